import pytest

from swishpress import SwishpressError
from swishpress.jobs.settings import Settings
from swishpress_service.webhooks import require_listed_host
from tests.helpers.services import WEBHOOK_SECRET

SETTINGS = Settings(webhook_hosts="Hooks.example,ported.example:8443", webhook_secret=WEBHOOK_SECRET)


def test_require_listed_host_with_listed_host_returns_url():
    assert require_listed_host("https://HOOKS.example/a", SETTINGS).host == "hooks.example"
    assert require_listed_host("https://ported.example:8443/a", SETTINGS).port == 8443


@pytest.mark.parametrize(
    "url",
    [
        "https://other.example/",
        "https://hooks.example.other.example/",
        "https://hooks.example@other.example/",
        "https://ported.example/",
        "ftp://hooks.example:21/",
        "hooks.example",
        "http://[",
    ],
)
def test_require_listed_host_with_other_url_raises(url):
    with pytest.raises(SwishpressError):
        require_listed_host(url, SETTINGS)
