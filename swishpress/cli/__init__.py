"""The `swishpress` command. Each subcommand imports its heavy dependencies lazily, which keeps `--help` fast."""

import click

from swishpress.cli.compress import compress
from swishpress.cli.construct import construct
from swishpress.cli.inspect import inspect
from swishpress.cli.jobs import manage_jobs
from swishpress.cli.roles import run_api, run_worker, serve
from swishpress.cli.verify import verify


@click.group(
    commands=[serve, run_api, run_worker, compress, verify, inspect, manage_jobs, construct],
    context_settings={"show_default": True},
)
@click.version_option(package_name="swishpress")
def main() -> None:
    """Compress a trained MLP or transformer, and verify its quality on held-out test rows."""
