"""Read the Parquet parts in a zip archive as one table, with a column for each key of its partition directories."""

import contextlib
import zipfile
from collections.abc import Iterator

import pyarrow as pa

from swishpress.api.errors import Code, format_names, translate_errors
from swishpress.files import File
from swishpress.importers.file_formats import FileFormat, detect_format
from swishpress.importers.tables.archive import extract_member, make_member_count_error, parse_partition_values
from swishpress.importers.tables.cells import Shapes, iterate_blocks
from swishpress.importers.tables.parquet import iterate_batches, read_shapes
from swishpress.importers.tables.table import Block, Table, make_dataset_error


def read_parquet_parts(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo]) -> Table:
    """Rows are numbered across `members`, in order. Only one part at a time is extracted."""

    @contextlib.contextmanager
    def open_part(member: zipfile.ZipInfo) -> Iterator[File]:
        detail = f"The part {format_names([member.filename])} is truncated or damaged. Write the table again."
        with translate_errors(Code.INVALID_DATASET, detail), extract_member(archive, member) as file:
            if file.size and detect_format(file) is not FileFormat.PARQUET:
                raise make_member_count_error(members)
            yield file

    for first_member in members:
        with open_part(first_member) as file:
            stored_shapes = read_shapes(file)
        if stored_shapes:
            break
    else:
        raise make_dataset_error("The dataset has no rows.")
    partition_values = list(map(parse_partition_values, members))
    # Some writers store the partition columns in the parts too.
    partition_columns = {
        key: _infer_partition_column([values[key] for values in partition_values])
        for key in partition_values[0]
        if key not in stored_shapes
    }
    shapes: Shapes = stored_shapes | dict.fromkeys(partition_columns, ())

    def iterate_part_batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        for index, member in enumerate(members):
            with open_part(member) as file:
                part_shapes = read_shapes(file)
                if not part_shapes:
                    continue
                if different_names := sorted(part_shapes.keys() ^ stored_shapes.keys()):
                    raise make_dataset_error(
                        f"The parts {format_names([first_member.filename, member.filename])} differ in the columns "
                        f"{format_names(different_names)}. Write every part with the same schema."
                    )
                for batch in iterate_batches(file, {name: shapes[name] for name in names if name in stored_shapes}):
                    columns = [
                        batch[name] if name in stored_shapes else pa.repeat(partition_columns[name][index], len(batch))
                        for name in names
                    ]
                    yield pa.record_batch(columns, names=names) if partition_columns else batch

    def read_blocks(names: list[str]) -> Iterator[Block]:
        return iterate_blocks(iterate_part_batches(names), names, shapes)

    notes = [f"The table was read from {len(members):,} Parquet parts, sorted by path."] if len(members) > 1 else []
    return Table(shapes, read_blocks, notes=tuple(notes), unordered_columns=frozenset(partition_columns))


def _infer_partition_column(values: list[str | None]) -> pa.Array:
    """Return one value for each part: integers or floats if all of `values` are, as Spark reads them, or else text."""
    column = pa.array(values, pa.string())
    for data_type in (pa.int64(), pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            return column.cast(data_type)
    return column
