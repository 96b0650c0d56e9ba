"""A small sample table, and helpers that write and read it in each format."""

import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter

from swishpress import Options
from swishpress.data.dataset import read_datasets
from swishpress.files import File
from swishpress.graph.signature import InputSpec, Signature

X = np.random.default_rng(0).uniform(-3, 3, (40, 3)).round(4)
X[:, 2] = X[:, 2] > 0
Y = np.random.default_rng(1).random(40).round(4)
HEADER = ["length", "width", "flag", "label"]
BODY = [[f"{value:g}" for value in row] for row in np.column_stack([X, Y])]


def make_signature(**row_shapes):
    """Each input is float32, except one named `hour`, which is int64."""
    dtypes = {name: np.dtype("int64" if name == "hour" else "float32") for name in row_shapes}
    return Signature(tuple(InputSpec(name, dtypes[name], shape) for name, shape in row_shapes.items()), None)


def read_dataset(path, signature=None, eval_path=None, **options):
    """Read `path` for a model that takes no missing values. By default it has one input of three values."""
    eval_file = eval_path and File.from_path(eval_path)
    dataset = read_datasets(
        File.from_path(path), eval_file, signature or make_signature(input=(3,)), Options(**options)
    )
    if dataset.missing_values:
        raise min(dataset.missing_values, key=lambda missing: missing.row_index).error
    return dataset


def assert_sample_table(dataset):
    np.testing.assert_array_equal(dataset.inputs["input"], X.astype(np.float32))
    np.testing.assert_array_equal(dataset.targets[:, 0], Y)


def format_csv(rows, delimiter=",", line_ending="\n"):
    return "".join(delimiter.join(row) + line_ending for row in rows)


def write_file(directory, content, name="data"):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_xlsx(path, rows, first_row=0, first_column=0):
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Measured in 2026")
        sheet = workbook.add_worksheet("Data")
        for index, row in enumerate(rows):
            sheet.write_row(first_row + index, first_column, row)
    return path


def build_zip(content, name="export/data.csv", other_names=("README.txt", "__MACOSX/export/._data.csv")):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for other_name in other_names:
            archive.writestr(other_name, "1,2\n")
        archive.writestr(name, content)
    return buffer.getvalue()


def write_spark_directory(directory, parts):
    """Write each dict of columns as a part in its subdirectory, such as `day=1` or "", with Spark's other files."""
    for index, (partition, columns) in enumerate(parts):
        path = directory / partition / f"part-{index:05}-6f1c2a7e-c000.snappy.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path)
        write_file(path.parent, b"crc\0\0\0\2\0", f".{path.name}.crc")
    write_file(directory, b"", "_SUCCESS")
    write_file(directory, b"crc\0\0\0\2\0", "._SUCCESS.crc")
    return directory
