"""click parameters that several commands use, including one flag per field of `Options`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from swishpress.api.options import LIST_OPTION_NAMES, Options, format_validation_errors, parse_name_list

CommandFunction = Callable[..., None]
CommandDecorator = Callable[[CommandFunction], CommandFunction]

json_flag = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")


class OutputPath(click.Path):
    """A writable file path. Its parent directory is checked at parse time, so a typo fails before the job runs."""

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        directory = Path(value).parent
        if not directory.is_dir():
            self.fail(f"the directory {directory} does not exist", param, ctx)
        return super().convert(value, param, ctx)


def format_flag(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


def _create_option_flag(field_name: str) -> CommandDecorator:
    field = Options.model_fields[field_name]
    flag = format_flag(field_name)
    if field_name == "limits":
        return click.option("--limit", field_name, multiple=True, metavar="NAME=VALUE", help=field.description)
    if field_name in LIST_OPTION_NAMES:
        return click.option(flag, multiple=True, help=f"{field.description} Repeat the flag, or pass a JSON array.")
    if field.default is False:
        return click.option(flag, is_flag=True, default=None, help=field.description)
    default_help = "" if field.default is None else f" [default: {str(field.default).lower()}]"
    return click.option(flag, help=f"{field.description}{default_help}")


def add_option_flags(*field_names: str) -> CommandDecorator:
    """Return a decorator that adds a flag for each of `field_names`, by default for every field of `Options`.

    The flags take strings. `parse_option_flags` validates them.
    """

    def add_flags(command: CommandFunction) -> CommandFunction:
        for field_name in reversed(field_names or list(Options.model_fields)):
            command = _create_option_flag(field_name)(command)
        return command

    return add_flags


def parse_option_flags(flags: dict[str, Any]) -> Options:
    """Validate the values of the flags that `add_option_flags` added. Raise `click.UsageError` if one is invalid."""
    fields = {
        name: parse_name_list(value) if name in LIST_OPTION_NAMES else value
        for name, value in flags.items()
        if value is not None
    }
    limit_arguments = flags.get("limits", ())
    fields["limits"] = parse_key_value_pairs("--limit", limit_arguments)
    if len(fields["limits"]) < len(limit_arguments):
        raise click.UsageError("--limit repeats a metric name; pass each name once")
    try:
        return Options(**fields)
    except ValidationError as error:
        raise click.UsageError(format_validation_errors(error.errors())) from None


def parse_key_value_pairs(flag: str, arguments: tuple[str, ...]) -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument:
            raise click.UsageError(f"{flag} expects NAME=VALUE, but got {argument!r}")
    return dict(argument.split("=", 1) for argument in arguments)
