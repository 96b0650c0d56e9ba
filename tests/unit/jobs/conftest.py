import pytest

from swishpress.jobs.backend import Backend
from swishpress.jobs.settings import Settings


@pytest.fixture
def open_backend(tmp_path):
    """A factory of backends that share one SQLite database and one local store."""
    backends = []

    def create_backend(**settings):
        backends.append(Backend(Settings(data_dir=tmp_path, max_attempts=2, **settings)))
        return backends[-1]

    yield create_backend
    for backend in backends:
        backend.database.engine.dispose()
