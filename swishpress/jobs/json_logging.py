"""JSON logging for the service's long-running processes."""

import logging

from pythonjsonlogger.json import JsonFormatter


def configure_json_logging() -> None:
    """Log one JSON object per line, so that user-supplied text cannot forge a log line."""
    formatter = JsonFormatter(
        ["levelname", "name", "message"], timestamp="time", rename_fields={"levelname": "level", "name": "logger"}
    )
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("swishpress").setLevel(logging.INFO)
