"""Print the OpenAPI document: `python -m swishpress_service.spec > openapi/openapi.json`."""

import json

from swishpress.jobs.settings import Settings
from swishpress_service.app import create_app

if __name__ == "__main__":
    print(json.dumps(create_app(Settings()).openapi(), indent=1, ensure_ascii=False))
