"""Encode the values of the columns that the `segment` option names."""

import re
from dataclasses import dataclass

import numpy as np

from swishpress.api.errors import Code, SwishpressError, format_names
from swishpress.api.options import normalize_name
from swishpress.data.chunks import count_values, replace_values
from swishpress.data.dataset import Dataset
from swishpress.graph.signature import Array

MAX_SEGMENTS = 1000
# A column with more distinct spellings is rejected before they are normalized.
_MAX_SPELLINGS = 4 * MAX_SEGMENTS


@dataclass(frozen=True)
class Segmentation:
    """`codes` gives each row's index in `values`, the distinct values of `column`."""

    column: str
    values: list[str]
    codes: Array


def read_segments(dataset: Dataset) -> list[Segmentation]:
    return [_encode_column(column, cells) for column, cells in dataset.segments.items()]


def _encode_column(column: str, cells: Array) -> Segmentation:
    """Spellings that differ in case are one value, and so are 1 and 1.0. The versions 1.1 and 1.10 are two."""
    spellings, counts = count_values(cells, _MAX_SPELLINGS)
    texts = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", spelling.strip()) for spelling in spellings[:_MAX_SPELLINGS]]
    keys = [normalize_name(text) for text in texts]
    # The most frequent spelling of each value is assigned last.
    text_by_key = {keys[index]: texts[index] for index in np.argsort(counts[: len(keys)], kind="stable")}
    if len(text_by_key) > MAX_SEGMENTS or len(spellings) > _MAX_SPELLINGS:
        raise SwishpressError(
            Code.LIMIT_EXCEEDED,
            f"segment={format_names([column])} has more than {MAX_SEGMENTS:,} different values, which is the limit. "
            "Name a column that groups them into bins.",
        )
    code_by_key = {key: code for code, key in enumerate(sorted(text_by_key))}
    values = [text_by_key[key] for key in code_by_key]
    return Segmentation(column, values, replace_values(cells, spellings, np.array([code_by_key[key] for key in keys])))
