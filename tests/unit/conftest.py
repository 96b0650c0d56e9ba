"""Override the service fixtures, so that `make test-unit` cannot start a service."""

import pytest


@pytest.fixture(scope="session")
def service():
    pytest.fail("Unit tests must not start a service. Move this test to tests/service.")


@pytest.fixture(scope="session")
def authenticated_service(service):
    """Fail through `service`."""
