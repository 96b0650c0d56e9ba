"""The jobs in `tests/released`, as the release that stored them would serve them."""

import contextlib
import json
import sqlite3
from pathlib import Path

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
RELEASES = sorted(path.name for path in RELEASED_DIRECTORY.iterdir())


def load_released_job(release, status):
    """Return the JSON form of the release's job with that `status`: succeeded or failed."""
    uri = f"{(RELEASED_DIRECTORY / release / 'jobs.db').as_uri()}?immutable=1"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        database.row_factory = sqlite3.Row
        row = dict(database.execute("SELECT * FROM jobs WHERE status = ?", [status]).fetchone())
    json_fields = {name: json.loads(row[name]) for name in ("options", "uploads", "metadata", "error", "report")}
    return row | json_fields | {"progress": {"stage": row["stage"], "fraction": row["fraction"]}}
