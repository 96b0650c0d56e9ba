"""`swishpress construct`: build the network of Theorem 4.1 for a formula."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from swishpress.cli.exit_codes import handle_errors
from swishpress.cli.parameters import OutputPath, json_flag
from swishpress.reporting.text import format_table


@click.command(epilog="Put a formula that starts with a minus sign in parentheses.")
@click.argument("formula")
@click.option("--beta", type=float, required=True, help="Smoothness. Taylor polynomials have order ceil(beta) - 1.")
@click.option("--grid", type=int, required=True, help="M: the number of grid intervals on each axis.")
@click.option("--radius", type=float, help="An upper bound on the function's Hölder norm. By default, it is estimated.")
@click.option("--output", "-o", type=OutputPath(), required=True, help="Path of the float64 ONNX file to write.")
@json_flag
def construct(formula: str, beta: float, grid: int, radius: float | None, output: Path, as_json: bool) -> None:
    """Build the paper's low-rank Swish network for FORMULA, a function of x1, x2, ... on [0, 1]^d."""
    from swishpress import theory

    with handle_errors(as_json):
        construction = theory.construct(formula, beta=beta, grid=grid, radius=radius)
    construction.save(output)
    if as_json:
        click.echo(json.dumps({name: value for name, value in asdict(construction).items() if name != "model"}))
        return
    rows = [
        [name.replace("_", " "), value, getattr(construction.bound, name)]
        for name, value in asdict(construction.measured).items()
    ]
    click.echo(format_table(["", "this network", "the theorem's bound"], rows))
    if construction.radius_was_estimated:
        radius_source = "estimated from a sample, so the last two bounds are estimates too"
    else:
        radius_source = "from --radius"
    click.echo(
        f"\nlambda {construction.scale:.3g}, tau {construction.tau:g}, "
        f"Hölder radius {construction.radius:.4g} ({radius_source})."
    )
