"""Loading a pickle executes none of its code."""

import os

import pytest
import torch

import swishpress


@pytest.mark.parametrize("is_zip_format", [True, False])
@pytest.mark.parametrize("function", [os.mkdir, exec])
def test_compress_with_function_call_in_pickle_does_not_execute_it(tmp_path, inputs, is_zip_format, function):
    marker = tmp_path / "executed"
    argument = str(marker) if function is os.mkdir else f"import os; os.mkdir({str(marker)!r})"

    class Payload:
        def __reduce__(self):
            return function, (argument,)

    torch.save({"extra": Payload()}, tmp_path / "model", _use_new_zipfile_serialization=is_zip_format)
    with pytest.raises(swishpress.SwishpressError, match=r"no dense layer|not plain data"):
        swishpress.compress(tmp_path / "model", inputs)
    assert not marker.exists()
