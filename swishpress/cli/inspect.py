"""`swishpress inspect`: list a model's inputs and layers, with the ranks that `goal=rank` would assign."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from swishpress.api.options import Options
from swishpress.cli.exit_codes import handle_errors
from swishpress.cli.parameters import add_option_flags, json_flag, parse_option_flags
from swishpress.files import File
from swishpress.reporting.text import format_table

if TYPE_CHECKING:
    from swishpress.graph.model import ModelGraph
    from swishpress.graph.signature import Signature


@dataclass(frozen=True)
class _LayerRow:
    """One row of the output. The field names are the JSON keys and the table's column headers."""

    name: str
    block: str | None
    shape: str
    uses: int
    multiplications: int
    planned_rank: int | None
    planned_multiplications: int


@click.command()
@click.argument("model_path", metavar="MODEL", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@json_flag
@add_option_flags("rank_ratio", "layers")
def inspect(model_path: Path, as_json: bool, **option_flags: Any) -> None:
    """List MODEL's layers and blocks, their multiplications, and their planned ranks."""
    options = parse_option_flags(option_flags)
    from swishpress.graph.loading import analyze_model
    from swishpress.importers.model_file import read_model

    with handle_errors(as_json):
        source = read_model(File.from_path(model_path))
        model = analyze_model(source.get_graph())
        rows = _describe_layers(model, options)
    inputs = _describe_inputs(model.signature)
    totals = {
        "multiplications": sum(row.multiplications for row in rows),
        "planned_multiplications": sum(row.planned_multiplications for row in rows),
    }
    if as_json:
        click.echo(json.dumps({"inputs": inputs, "layers": [asdict(row) for row in rows], **totals}))
        return
    if source.chains:
        click.echo(f"The file has only weights. Inferred architecture: {source.chains[0].describe_steps('activation')}")
    for name, description in inputs.items():
        click.echo(f"Input {name!r}: {description}")
    click.echo(_format_layer_table(rows, totals))
    if totals["multiplications"] == totals["planned_multiplications"]:
        click.echo("goal=rank has nothing to factorize in this model.")


def _describe_inputs(signature: "Signature") -> dict[str, str]:
    """Map each input's name to its dtype and shape, such as `float32 [batch, 8]`."""
    batch_dimensions = [signature.fixed_batch_size or "batch"] if signature.has_batch_axis else []
    descriptions = {}
    for model_input in signature.inputs:
        shape = ", ".join(map(str, [*batch_dimensions, *model_input.row_shape]))
        descriptions[model_input.name] = f"{model_input.dtype} [{shape}]"
    return descriptions


def _get_block_names(model: "ModelGraph") -> dict[str, str]:
    """Map the key of each layer that is in a block to the block's name, such as `feed-forward 2`."""
    from swishpress.graph.analysis.blocks import find_blocks

    block_names = {}
    block_counts = Counter[str]()
    for block in find_blocks(model):
        kind = block.kind.replace("_", "-")
        block_counts[kind] += 1
        for layer_index in block.layers:
            block_names[model.layers[layer_index].key] = f"{kind} {block_counts[kind]}"
    return block_names


def _describe_layers(model: "ModelGraph", options: Options) -> list[_LayerRow]:
    from swishpress.layer_selection import plan_ranks, select_layers
    from swishpress.methods.ranks import count_multiplications

    selection = select_layers(model, options)
    selected_keys = [layer.key for layer in selection.layers]
    rank_by_key = dict(zip(selected_keys, plan_ranks(selection, options), strict=True))
    block_names = _get_block_names(model)
    rows = []
    for layer in model.all_layers:
        planned_rank = rank_by_key.get(layer.key)
        input_size, output_size = layer.shape
        rows.append(
            _LayerRow(
                name=layer.name,
                block=block_names.get(layer.key),
                shape=" x ".join(str(size) for size in (input_size, layer.rank, output_size) if size),
                uses=layer.use_count,
                multiplications=layer.multiplications,
                planned_rank=planned_rank,
                planned_multiplications=count_multiplications(layer, planned_rank),
            )
        )
    return rows


def _format_layer_table(rows: list[_LayerRow], totals: dict[str, int]) -> str:
    columns = [field.name for field in fields(_LayerRow)]
    if not any(row.block for row in rows):
        columns.remove("block")
    records: list[dict[str, Any]] = [*map(asdict, rows), {"name": "total", **totals}]
    header = [column.replace("_", " ") for column in columns]
    return format_table(header, [[record.get(column, "") for column in columns] for record in records])
