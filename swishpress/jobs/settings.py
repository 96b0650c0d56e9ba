"""The service's settings. Each is read from SWISHPRESS_<NAME>."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

_SECONDS_PER_HOUR = 3600
_OWNER_PATTERN = r"[\w.@-]{1,64}"
_WEBHOOK_SECRET_ENTRY = re.compile(
    rf"(?:(?P<owner>{_OWNER_PATTERN}):)?(?P<secret>(whsec_)?[A-Za-z0-9+/]{{22,}}={{0,2}})"
)


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


CommaSeparated = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SWISHPRESS_", frozen=True, env_ignore_empty=True, hide_input_in_errors=True
    )

    data_dir: Path = Field(default=Path("swishpress-data"), description="Holds the default database and store.")
    database_url: str | None = Field(
        default=None, description="`postgresql://...`. By default, SQLite in the data directory."
    )
    store_url: str | None = Field(
        default=None, pattern="^s3://", description="`s3://bucket/prefix`. By default, the data directory."
    )
    broker_url: str = Field(default="redis://127.0.0.1:6379/0", description="Redis. `serve` starts its own.")
    api_keys: Annotated[dict[str, str], NoDecode] = Field(
        default={}, repr=False, description="`owner:key,owner:key`. Required to listen beyond loopback."
    )
    max_upload_bytes: int = Field(
        default=64 * 2**30, gt=0, description="The maximum size of a request, or of an object read by URI."
    )
    stall_seconds: float = Field(default=60, gt=0, description="How long an upload or download may be idle.")
    max_queued_jobs: int = Field(default=1000, gt=0, description="For each owner. Further submissions get a 429.")
    max_time_budget: float = Field(
        default=6 * _SECONDS_PER_HOUR, gt=0, description="The maximum `time_budget`, in seconds."
    )
    source_prefixes: CommaSeparated = Field(
        default=[], description="`s3://bucket/prefix/,...`, that URIs may be under."
    )
    webhook_hosts: CommaSeparated = Field(default=[], description="`host,host:port,...`, that webhooks may go to.")
    webhook_secret: SecretStr | None = Field(
        default=None, description="Signs webhooks: `whsec_` and base64, or `owner:secret,...` for several owners."
    )
    keep_uploads_seconds: float = Field(
        default=_SECONDS_PER_HOUR, ge=0, description="How long uploads are kept after their job ends."
    )
    keep_results_seconds: float | None = Field(
        default=None, gt=0, description="How long a job is kept after it ends. By default, until it is deleted."
    )
    concurrency: int = Field(
        default=1, gt=0, description="Concurrent jobs on a CPU worker. A GPU worker runs one per GPU."
    )
    require_gpu: bool = Field(default=False, description="A worker without a usable, free GPU exits at start.")
    wait_for_gpu: bool = Field(
        default=False, description="A job that needs a GPU stays queued while no worker has one, instead of failing."
    )
    job_memory_bytes: int | None = Field(
        default=None,
        gt=0,
        description="A job's memory limit. By default, 80% of the memory, divided among concurrent jobs.",
    )
    lease_seconds: float = Field(default=15, gt=0, description="How long a worker keeps its job without a heartbeat.")
    max_attempts: int = Field(default=3, gt=0, description="The number of interruptions after which a job fails.")
    grace_seconds: float = Field(default=900, ge=0, description="Time past `time_budget` before a job is stopped.")

    @field_validator("api_keys", mode="before")
    @classmethod
    def _parse_api_keys(cls, value: object) -> object:
        """Return the owner of each key. An owner may have several keys, to allow rotation without downtime."""
        if not isinstance(value, str):
            return value
        matches = [re.fullmatch(rf"\s*({_OWNER_PATTERN}):([!-~]+)\s*", part) for part in value.split(",")]
        owners_by_key = {match[2]: match[1] for match in matches if match}
        if len(owners_by_key) < len(matches):
            raise ValueError("write name:key,name:key, with no key twice")
        return owners_by_key

    @model_validator(mode="after")
    def _validate_webhooks_and_sources(self) -> Self:
        if self.webhook_hosts:
            self._parse_webhook_secrets()
        if not all(re.fullmatch(r"s3://[^/]+(/.*)?", prefix) for prefix in self.source_prefixes):
            raise ValueError("each of source_prefixes must look like s3://bucket/prefix/")
        return self

    @property
    def owners(self) -> set[str]:
        """Without API keys there is one owner, whose name is empty."""
        return set(self.api_keys.values()) or {""}

    def get_webhook_secret(self, owner: str) -> str | None:
        """Return the secret that signs `owner`'s webhooks, or None if it has none.

        A secret without an owner prefix applies only while there is a single owner. If it were shared, one owner could
        have a valid event sent to another's receiver.
        """
        secrets = self._parse_webhook_secrets()
        if self.owners == {owner} and None in secrets:
            return secrets[None]
        return secrets.get(owner)

    def _parse_webhook_secrets(self) -> dict[str | None, str]:
        """Return the secrets by owner. The key of a secret without an owner prefix is None."""
        text = self.webhook_secret.get_secret_value() if self.webhook_secret else ""
        secrets: dict[str | None, str] = {}
        for entry in text.split(","):
            match = _WEBHOOK_SECRET_ENTRY.fullmatch(entry.strip())
            if match is None or match["owner"] in secrets:
                raise ValueError(
                    "webhook_hosts needs a webhook_secret: whsec_ and at least 16 random bytes in base64, or "
                    "owner:secret,owner:secret with each owner once"
                )
            secrets[match["owner"]] = match["secret"]
        return secrets
