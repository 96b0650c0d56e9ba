"""Whole jobs on data as pipelines store it."""

import numpy as np
import pytest
import torch

import swishpress
from bench.harness import predict_outputs
from bench.workloads import build_swish_mlp
from swishpress.importers.live_module import export_module
from tests.helpers.assertions import decode_test_mask
from tests.helpers.tables import write_spark_directory


@torch.no_grad()
def build_quantile_network(x):
    """Return an MLP whose outputs are a function with a standard deviation of 20, minus 5, plus 0 and plus 5."""
    torch.manual_seed(0)
    module = build_swish_mlp(4, 32, 32, 3)
    module[-1].weight[:] = 20 * module[-1].weight[0] / module(x)[:, 0].std()
    module[-1].bias += torch.tensor([95, 100, 105]) - module(x).mean(0)
    return module


def test_compress_quantiles_with_count_label_in_spark_directory_reports_coverage(tmp_path):
    x = torch.randn(3000, 4, generator=torch.Generator().manual_seed(0))
    module = build_quantile_network(x)
    model = export_module(module, x, tmp_path / "model.onnx")
    counts = (module(x)[:, 1] + 5 * torch.randn(len(x))).round().detach().numpy()
    parts = [
        (f"day={day}", {"features": x[rows].tolist(), "label": counts[rows]})
        for day, rows in enumerate(np.split(np.arange(len(x)), 3))
    ]

    result = swishpress.compress(model, write_spark_directory(tmp_path / "table", parts))

    report = result.report
    test_rows = decode_test_mask(report.data.held_out_mask, len(x))
    expected = (predict_outputs(result.model, x.numpy()) > counts[:, None])[test_rows].mean(0)
    names = [f"coverage:output[{index}]" for index in range(3)]
    assert [report.compressed.quality[name] for name in names] == pytest.approx(expected)
    assert [report.original.quality[name] for name in names] == pytest.approx([0.16, 0.5, 0.84], abs=0.06)
    report.compressed.quality[names[0]] = report.original.quality[names[0]] + 0.005
    assert "0.5 points higher" in report.html()
