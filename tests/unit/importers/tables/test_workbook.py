"""Reading xlsx workbooks."""

import numpy as np
import pytest

from swishpress import SwishpressError
from tests.helpers.tables import HEADER, X, Y, assert_sample_table, read_dataset, write_xlsx


def test_read_workbook_offset_table_keeps_values_and_row_numbers(tmp_path):
    rows = [["Measurements"], [], HEADER, *np.column_stack([X, Y]).tolist()]
    assert_sample_table(read_dataset(write_xlsx(tmp_path / "data", rows, first_row=2, first_column=1)))
    rows[5][1] = None
    with pytest.raises(SwishpressError, match="Row 8, column 'width' is empty"):
        read_dataset(write_xlsx(tmp_path / "data", rows, first_row=2, first_column=1))
