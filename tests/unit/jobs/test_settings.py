import pytest
from pydantic import ValidationError

from swishpress.jobs.settings import Settings

SECRET = "whsec_" + "A" * 32
OTHER_SECRET = "whsec_" + "B" * 32


@pytest.mark.parametrize(
    ("api_keys", "webhook_secret", "expected"),
    [
        ({}, SECRET, {"": SECRET}),
        ("ada:old,ada:new", SECRET, {"ada": SECRET, "": None, "removed": None}),
        ("ada:1,bob:2", SECRET, {"ada": None, "bob": None}),
        ("ada:1,bob:2,cy:3", f"ada:{SECRET}, bob:{OTHER_SECRET}", {"ada": SECRET, "bob": OTHER_SECRET, "cy": None}),
    ],
)
def test_get_webhook_secret_for_each_owner_is_never_shared_implicitly(api_keys, webhook_secret, expected):
    settings = Settings(api_keys=api_keys, webhook_hosts="hooks.example", webhook_secret=webhook_secret)
    assert {owner: settings.get_webhook_secret(owner) for owner in expected} == expected


@pytest.mark.parametrize("webhook_secret", [None, "short", f"ada:{SECRET},ada:{OTHER_SECRET}", f"ada:{SECRET},bob:"])
def test_settings_with_invalid_webhook_secret_raises(webhook_secret):
    with pytest.raises(ValidationError, match="needs a webhook_secret"):
        Settings(webhook_hosts="hooks.example", webhook_secret=webhook_secret)
