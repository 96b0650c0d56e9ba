"""`swishpress.verify` and `swishpress verify`, on candidates that other tools made."""

import copy
import json
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from pydantic import ValidationError
from scipy import stats
from sklearn import metrics

import swishpress
from bench.harness import count_multiplications, predict_outputs
from bench.verify import measure_confirmation_rate, write_formats, write_workload
from bench.workloads import write_mlp_onnx, write_onnx_graph
from swishpress import Code, Report, SwishpressError
from swishpress.api.options import SEARCH_OPTION_NAMES
from swishpress.reporting.text import format_comparison
from tests.helpers.cli import run_cli
from tests.helpers.configs import replace_config, use_small_storage
from tests.helpers.workloads import save_npz

ROWS = np.random.default_rng(0).normal(size=(2000, 4)).astype("f")
WEIGHTS = np.random.default_rng(1).normal(size=(4, 3)).astype("f")
SIGNATURE = "(float[n,4] x) => (float[n,3] y)"


def write_noisy_copy(example, path, noise_std):
    torch.manual_seed(0)
    network = copy.deepcopy(example.network).requires_grad_(False)
    for parameter in network.parameters():
        parameter.add_(noise_std * parameter.std(unbiased=False) * torch.randn_like(parameter))
    return write_mlp_onnx(network, path)


def write_linear_model(path, signature=SIGNATURE, nodes=("y = MatMul(x, w)",), **constants):
    return write_onnx_graph(path, signature, list(nodes), {"w": WEIGHTS} | constants)


def list_failed_checks(report):
    return [check.metric for check in report.checks if check.interval[1] > check.limit]


def assert_renders(report):
    """A report must survive JSON, and both renderers must accept it."""
    assert Report.model_validate_json(report.model_dump_json()) == report
    assert report.summary in format_comparison(report)
    assert "<h2>Candidates" not in report.html()


def use_small_batches(monkeypatch, batch_size=1000):
    replace_config(
        monkeypatch, "evaluation.streaming", min_batch_size=batch_size, max_batch_size=batch_size, bucket_count=256
    )


def test_verify_with_close_copy_is_confirmed_on_every_row(classifier, tmp_path):
    candidate = write_noisy_copy(classifier, tmp_path / "candidate.onnx", 0.001)
    report = swishpress.verify(classifier.model, candidate, (classifier.test_x, classifier.test_y))
    assert (report.kind, report.verdict, report.advice, report.warnings) == ("verify", "confirmed", None, [])
    assert (report.data.fit_rows, report.data.steering_rows, report.data.held_out_rows) == (0, 0, 3000)
    assert "trained or calibrated must be left out" in report.assumptions[0]
    predictions = predict_outputs(candidate.read_bytes(), classifier.test_x).argmax(1)
    assert report.compressed.quality["accuracy"] == pytest.approx((predictions == classifier.test_y).mean())
    assert report.compressed.multiplications == count_multiplications(candidate.read_bytes())
    assert report.compressed.bytes == candidate.stat().st_size
    assert report.distance.batch_dependence < 1e-5
    assert [file.field for file in report.inputs] == ["original", "candidate", "dataset"]
    assert_renders(report)


def test_verify_with_damaged_copy_returns_missed_report(regressor, tmp_path):
    candidate = write_noisy_copy(regressor, tmp_path / "candidate.onnx", 0.1)
    report = swishpress.verify(regressor.model, candidate, (regressor.test_x, regressor.test_y))
    assert (report.verdict, report.recommended) == ("missed", False)
    assert "rmse" in list_failed_checks(report)
    assert report.advice.startswith("The candidate reached a tolerance of")
    assert_renders(report)


def test_verify_with_delivered_file_reports_same_sizes_as_compress(regressor):
    result = swishpress.compress(regressor.model, regressor.dataset, tolerance=0.5, step_budget=50)
    report = swishpress.verify(regressor.model, result.model, (regressor.test_x, regressor.test_y), tolerance=0.6)
    assert report.verdict == "confirmed"
    fields = {"multiplications", "parameters", "bytes"}
    for model in ("original", "compressed"):
        expected = getattr(result.report, model).model_dump(include=fields)
        assert getattr(report, model).model_dump(include=fields) == expected
        assert set(expected) == fields


def test_verify_with_dynamic_quantization_counts_batch_dependence_against_tolerance(regressor, tmp_path):
    candidate = tmp_path / "dynamic.onnx"
    quantization.quantize_dynamic(regressor.model, candidate, reduce_range=True)
    x = regressor.test_x[:1024]
    report = swishpress.verify(regressor.model, candidate, x, tolerance=0.5)
    single_row_outputs = np.concatenate([predict_outputs(candidate.read_bytes(), row[None]) for row in x[:200]])
    batch_outputs = predict_outputs(candidate.read_bytes(), x)
    expected = np.sqrt(np.square(single_row_outputs - batch_outputs[:200]).mean()) / batch_outputs.std()
    assert report.distance.batch_dependence == pytest.approx(expected, rel=0.25)
    assert "depends on the other rows of its batch" in report.warnings[0]
    assert report.compressed.multiplications == report.original.multiplications
    checks = {check.metric: check for check in report.checks}
    assert checks["batches:distance"].change == pytest.approx(
        checks["distance"].change + report.distance.batch_dependence, rel=0.01
    )

    tolerance = checks["distance"].interval[1] * 1.05
    report = swishpress.verify(regressor.model, candidate, x, tolerance=tolerance)
    assert (report.verdict, list_failed_checks(report)) == ("missed", ["batches:distance"])
    assert "quantize statically" in report.advice
    assert_renders(report)


@pytest.mark.parametrize("quantization_format", list(quantization.QuantFormat))
def test_verify_with_static_quantization_has_no_batch_dependence(classifier, tmp_path, quantization_format):
    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return feeds.pop() if feeds else None

    feeds = [{"x": classifier.x}]
    candidate = tmp_path / "static.onnx"
    quantization.quantize_static(classifier.model, candidate, Reader(), quantization_format, reduce_range=True)
    report = swishpress.verify(candidate, candidate, (classifier.test_x, classifier.test_y))
    assert (report.verdict, report.task, report.distance.batch_dependence) == ("confirmed", "classification", 0)
    # The operator format has QGemm, which is not a standard operator.
    expected = count_multiplications(classifier.model.read_bytes())
    assert report.compressed.multiplications == (expected if quantization_format.name == "QDQ" else None)


def test_verify_with_candidate_that_is_wrong_only_on_single_rows_is_missed(tmp_path):
    original = write_linear_model(tmp_path / "original.onnx")
    nodes = ["mean = ReduceMean<axes=[0]>(x)", "centered = Sub(x, mean)", "y = MatMul(centered, w)"]
    report = swishpress.verify(
        original, write_linear_model(tmp_path / "candidate.onnx", nodes=nodes), ROWS, tolerance=0.2
    )
    assert report.verdict == "missed"
    assert [metric.rpartition(":")[0] for metric in list_failed_checks(report)] == ["batches:distance"]


def sample_weights(*shape):
    return np.random.default_rng(2).normal(0, 0.4, shape).astype("f")


ARCHITECTURES = {
    "convolutional": (
        "(float[n,2,6,6] x) => (float[n,3,4,4] y)",
        ["c = Conv(x, w)", "y = Tanh(c)"],
        {"w": sample_weights(3, 2, 3, 3)},
    ),
    "recurrent": (
        "(float[n,5,4] x) => (float[2,n,4] y)",
        ["t = Transpose<perm=[1,0,2]>(x)", 'all, y = LSTM<hidden_size=4, direction="bidirectional">(t, w, w)'],
        {"w": sample_weights(2, 16, 4)},
    ),
    "fused": (
        "(float[n,4] x) => (float[n,4] y)",
        ["h = SimplifiedLayerNormalization(x, w)", "y = com.microsoft.FastGelu(h)"],
        {"w": sample_weights(4)},
    ),
    "elementwise": ("(float[n,4] x) => (float[n,4] y)", ["h = Mul(x, w)", "y = Sin(h)"], {"w": sample_weights(4)}),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_verify_without_dense_layers_omits_multiplications(tmp_path, name):
    signature, nodes, constants = ARCHITECTURES[name]

    def write_model(scale):
        return write_onnx_graph(tmp_path / f"{scale}.onnx", signature, nodes, {"w": scale * constants["w"]})

    original = write_model(1)
    row_shape = [axis.dim_value for axis in onnx.load(original).graph.input[0].type.tensor_type.shape.dim[1:]]
    x = np.random.default_rng(0).normal(size=(500, *row_shape)).astype("f")
    report = swishpress.verify(original, write_model(1.0001), x)
    assert (report.verdict, report.warnings) == ("confirmed", [])
    assert report.compressed.parameters == constants["w"].size
    assert "multiplications" not in json.loads(report.model_dump_json())["compressed"]
    assert_renders(report)
    assert swishpress.verify(original, write_model(1.2), x).verdict == "missed"
    with pytest.raises(SwishpressError, match="max_multiplications cannot be checked"):
        swishpress.verify(original, original, x, max_multiplications=100)


def test_verify_with_local_function_counts_its_multiplications(tmp_path):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17, "local": 1]>
        g {SIGNATURE} {{ h = local.Square(x) y = MatMul(h, w) }}
        <domain: "local", opset_import: ["": 17]> Square (a) => (b) {{ b = Mul(a, a) }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, tmp_path / "model.onnx")
    report = swishpress.verify(tmp_path / "model.onnx", tmp_path / "model.onnx", ROWS)
    assert (report.verdict, report.original.multiplications, report.compressed.multiplications) == ("confirmed", 12, 12)


def test_verify_with_only_discrete_output_checks_agreement(tmp_path):
    def write_model(name, weights):
        nodes = ["scores = MatMul(x, w)", "y = ArgMax<axis=1, keepdims=0>(scores)"]
        return write_linear_model(tmp_path / name, "(float[n,4] x) => (int64[n] y)", nodes, w=weights)

    original = write_model("original.onnx", WEIGHTS)
    dataset = (ROWS, (ROWS @ WEIGHTS).argmax(1))
    report = swishpress.verify(original, write_model("scaled.onnx", 2 * WEIGHTS), dataset)
    assert (report.verdict, [check.metric for check in report.checks]) == ("confirmed", ["agreement:y"])
    assert_renders(report)
    report = swishpress.verify(original, write_model("damaged.onnx", WEIGHTS + np.eye(4, 3, dtype="f")), dataset)
    assert list_failed_checks(report) == ["agreement:y"]


def test_verify_with_label_and_map_outputs_checks_both(tmp_path):
    def write_model(name, keys="0,1,2", label_source="scores"):
        nodes = [
            "scores = MatMul(x, w)",
            "negated = Neg(scores)",
            "p = Softmax(scores)",
            f"label = ArgMax<axis=1, keepdims=0>({label_source})",
            f"y = ai.onnx.ml.ZipMap<classlabels_int64s=[{keys}]>(p)",
        ]
        path = write_linear_model(tmp_path / name, "(float[n,4] x) => (int64[n] label, seq(map(int64,float)) y)", nodes)
        model = onnx.load(path)
        model.opset_import.add(domain="ai.onnx.ml", version=1)
        onnx.save(model, path)
        return path

    original = write_model("original.onnx")
    dataset = (ROWS, (ROWS @ WEIGHTS + np.random.default_rng(3).gumbel(size=(len(ROWS), 3))).argmax(1))
    report = swishpress.verify(original, original, dataset)
    assert (report.verdict, report.task) == ("confirmed", "classification")
    report = swishpress.verify(original, write_model("label.onnx", label_source="negated"), dataset)
    assert "accuracy:label" in list_failed_checks(report)
    assert (
        "has the keys '1', '2', '3'" in swishpress.verify(original, write_model("keys.onnx", "1,2,3"), dataset).advice
    )


@pytest.mark.parametrize(
    ("signature", "nodes", "expected_cause", "is_scored"),
    [
        (
            "(float[n,4] y) => (float[n,3] x)",
            ["x = MatMul(y, w)"],
            "its inputs are 'y', where the original's are 'x'",
            True,
        ),
        ("(float[n,4] x) => (float[n,3] z)", ["y = MatMul(x, w)", "z = Identity(y)"], "its outputs are 'z'", True),
        ("(float[n,4] x) => (float[n,3] y, float[n,3] z)", ["y = MatMul(x, w)", "z = Neg(y)"], "are 'y', 'z'", False),
        (
            "(float[1,4] x) => (float[1,3] y)",
            ["y = MatMul(x, w)"],
            "shape [1, 4], where the original's has [any, 4]",
            False,
        ),
        ("(double[n,4] x) => (float[n,3] y)", ["h = Cast<to=1>(x)", "y = MatMul(h, w)"], "type tensor(double)", False),
        ("(float[n,4] x) => (double[n,3] y)", ["h = MatMul(x, w)", "y = Cast<to=11>(h)"], "type tensor(double)", False),
        ("(float[n,4] x) => (float[3,n] y)", ["h = MatMul(x, w)", "y = Transpose(h)"], "has the shape [3, 7]", False),
        (
            SIGNATURE,
            ["h = Reshape(x, single_row)", "y = MatMul(h, w)"],
            "fails on rows that the original accepts",
            False,
        ),
    ],
)
def test_verify_with_other_interface_is_missed(tmp_path, signature, nodes, expected_cause, is_scored):
    original = write_linear_model(tmp_path / "original.onnx")
    candidate = write_linear_model(tmp_path / "candidate.onnx", signature, nodes, single_row=[1, 4])
    report = swishpress.verify(original, candidate, ROWS)
    assert (report.verdict, list_failed_checks(report)) == ("missed", ["interface"])
    assert expected_cause in report.failure_cause
    assert report.compressed.quality.get("distance") == (0 if is_scored else None)
    assert_renders(report)


def test_verify_with_other_interface_and_many_rows_claims_no_checks(monkeypatch, tmp_path):
    use_small_batches(monkeypatch, 500)
    original = write_linear_model(tmp_path / "original.onnx")
    candidate = write_linear_model(tmp_path / "c.onnx", "(float[n,4] x) => (float[n,2] y)", w=WEIGHTS[:, :2])
    assert "checks cover every row" in swishpress.verify(original, original, ROWS).assumptions[-1]
    assert "checks cover every row" not in " ".join(swishpress.verify(original, candidate, ROWS).assumptions)


def test_verify_with_changed_constant_output_is_missed(tmp_path):
    def write_model(value):
        nodes = ["y = MatMul(x, w)", "log_std = Identity(value)"]
        signature = "(float[n,4] x) => (float[n,3] y, float[1] log_std)"
        return write_linear_model(tmp_path / f"{value}.onnx", signature, nodes, value=np.float32([value]))

    assert swishpress.verify(write_model(1), write_model(1), ROWS).verdict == "confirmed"
    assert "'log_std', which is constant" in swishpress.verify(write_model(1), write_model(2), ROWS).failure_cause


def test_verify_with_nan_weights_is_missed(tmp_path):
    candidate = write_linear_model(tmp_path / "candidate.onnx", w=WEIGHTS * np.float32("nan"))
    report = swishpress.verify(write_linear_model(tmp_path / "original.onnx"), candidate, ROWS)
    assert (report.verdict, list_failed_checks(report)) == ("missed", ["non_finite_outputs"])
    assert_renders(report)


@pytest.mark.parametrize("is_live", [False, True])
def test_verify_with_pytorch_original_pairs_names_by_position(regressor, tmp_path, is_live):
    torch.save(regressor.network, tmp_path / "model.pt")
    original = regressor.network if is_live else tmp_path / "model.pt"
    report = swishpress.verify(original, regressor.model, (regressor.test_x, regressor.test_y))
    assert report.verdict == "confirmed"


def test_verify_with_external_data_counts_it_in_size(regressor, tmp_path):
    candidate = tmp_path / "candidate.onnx"
    onnx.save(onnx.load(regressor.model), candidate, save_as_external_data=True, location="weights.data")
    report = swishpress.verify(regressor.model, candidate, regressor.test_x)
    assert report.compressed.bytes == candidate.stat().st_size + (tmp_path / "weights.data").stat().st_size
    with pytest.raises(SwishpressError, match=r"In candidate: .* Send it as candidate_data"):
        swishpress.verify(regressor.model, candidate, regressor.test_x, candidate_data=[])


@pytest.mark.parametrize(("name", "usage"), [("max_bytes", 200), ("max_multiplications", 12), ("max_latency_ms", 0.01)])
def test_verify_with_budget_is_missed_only_if_exceeded(tmp_path, name, usage):
    model = write_linear_model(tmp_path / "model.onnx")
    report = swishpress.verify(model, model, ROWS, **{name: 1000 * usage})
    assert report.verdict == "confirmed"
    assert_renders(report)
    report = swishpress.verify(model, model, ROWS, **{name: 1e-6 if name == "max_latency_ms" else usage // 2})
    assert (report.verdict, list_failed_checks(report)) == ("missed", [name.removeprefix("max_")])
    assert f"raise {name} to" in report.advice
    assert_renders(report)


def test_verify_with_constant_candidate_and_noisy_labels_fails_quality_floor(tmp_path):
    def write_model(scale):
        weights = np.float32([[scale], [0], [0], [0]])
        return write_linear_model(tmp_path / f"{scale}.onnx", "(float[n,4] x) => (float[n,1] y)", w=weights)

    x = np.random.default_rng(0).normal(size=(30_000, 4)).astype("f")
    dataset = (x, np.random.default_rng(1).normal(0.1 * x[:, 0]))
    report = swishpress.verify(write_model(0.1), write_model(0), dataset)
    assert report.verdict == "missed"
    assert {"quality_floor", "input_effects"} <= set(list_failed_checks(report))


@pytest.mark.parametrize("name", [*SEARCH_OPTION_NAMES, "eval_dataset", "accept"])
def test_verify_with_search_option_is_rejected(name):
    with pytest.raises(ValidationError, match=f"{name} is only for a search"):
        swishpress.verify("original.onnx", "candidate.onnx", "data.npz", **{name: None})


def test_verify_with_dataset_as_candidate_names_order_of_files(regressor):
    with pytest.raises(SwishpressError, match="original, candidate, dataset") as error:
        swishpress.verify(regressor.model, regressor.dataset, regressor.dataset)
    assert error.value.code == Code.INVALID_MODEL


@pytest.mark.parametrize("example_name", ["regressor", "classifier"])
@pytest.mark.parametrize("group_count", [None, 40, 2000])
def test_verify_with_streamed_rows_matches_single_batch(request, monkeypatch, tmp_path, example_name, group_count):
    example = request.getfixturevalue(example_name)
    candidate = write_noisy_copy(example, tmp_path / "candidate.onnx", 0.01)
    x = np.concatenate([example.x, example.test_x])
    dataset = {"x": x, "y": np.concatenate([example.y, example.test_y]), "region": np.arange(len(x)) % 60 // 29}
    options = {"segment": "region", "limits": {"mae" if example_name == "regressor" else "recall@0.5": 0.1}}
    if group_count:
        dataset["customer"] = np.arange(len(x)) % group_count
        options["group"] = "customer"
    expected = swishpress.verify(example.model, candidate, dataset, **options)
    use_small_batches(monkeypatch, 2000)
    report = swishpress.verify(example.model, candidate, dataset, **options)

    assert "in batches of about 2,000" in report.assumptions[-1]
    assert report.verdict == expected.verdict
    assert [(segment.rows, segment.verdict) for segment in report.segments] == [
        (segment.rows, segment.verdict) for segment in expected.segments
    ]
    expected_checks = {check.metric: check for check in expected.checks if ":" not in check.metric}
    for check in (check for check in report.checks if check.metric in expected_checks):
        expected_check = expected_checks[check.metric]
        width = expected_check.interval[1] - expected_check.change
        assert check.change == pytest.approx(expected_check.change, abs=0.2 * width + 1e-9), check.metric
        assert 0.85 * width <= check.interval[1] - check.change <= 2.5 * width, check.metric
    predictions = predict_outputs(candidate.read_bytes(), x)
    if example_name == "regressor":
        expected_rmse = metrics.root_mean_squared_error(dataset["y"], predictions)
        assert report.compressed.quality["rmse"] == pytest.approx(expected_rmse)
    else:
        assert report.compressed.quality["accuracy"] == pytest.approx((predictions.argmax(1) == dataset["y"]).mean())


def test_verify_with_streamed_rows_finds_single_wrong_row(monkeypatch, tmp_path):
    use_small_batches(monkeypatch)
    x = np.random.default_rng(0).normal(size=(8000, 4)).astype("f")
    nodes = [
        "h = MatMul(x, w)",
        "m = ReduceMax<axes=[1]>(x)",
        "is_bad = Equal(m, largest)",
        "y = Where(is_bad, bad, h)",
    ]
    original = write_linear_model(tmp_path / "original.onnx")
    for value, expected_metric in [(100, "distance:y[0]"), ("nan", "non_finite_outputs")]:
        candidate = write_linear_model(tmp_path / "c.onnx", nodes=nodes, largest=x.max(), bad=np.float32(value))
        assert expected_metric in list_failed_checks(swishpress.verify(original, candidate, x))


@pytest.mark.parametrize("format_name", ["NPZ", "Parquet parts"])
def test_verify_with_four_times_the_rows_allocates_same_memory(monkeypatch, tmp_path, format_name):
    use_small_batches(monkeypatch, 4096)
    use_small_storage(monkeypatch, 2**16)
    replace_config(monkeypatch, "evaluation.base_evaluator", max_row_count=256)
    peaks = []
    for row_count in (30_000, 120_000):
        original, candidate, dataset = write_workload(tmp_path, (4, 8, 3), "classification", row_count)
        path = write_formats(dataset)[format_name]
        tracemalloc.start()
        try:
            assert swishpress.verify(original, candidate, path).data.held_out_rows == row_count
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    # One more array of indices in memory would take 8 bytes for each row.
    assert peaks[1] - peaks[0] < 4 * 90_000


@pytest.mark.parametrize("example_name", ["classifier", "regressor"])
def test_verify_with_rows_in_files_matches_rows_in_memory(request, monkeypatch, tmp_path, example_name):
    example = request.getfixturevalue(example_name)
    candidate = write_noisy_copy(example, tmp_path / "candidate.onnx", 0.01)
    indices = np.arange(len(example.test_x))
    dataset = {
        "x": np.asfortranarray(example.test_x),
        "y": example.test_y.astype(str),
        "region": np.where(indices < 2000, "north", "southwest"),
        "customer": indices // 3,
    }
    options = {"segment": "region", "group": "customer"}
    expected = swishpress.verify(example.model, candidate, dataset, **options)
    use_small_storage(monkeypatch, 2**12)
    report = swishpress.verify(example.model, candidate, dataset, **options)

    assert (report.verdict, report.data) == (expected.verdict, expected.data)
    assert report.compressed.quality == pytest.approx(expected.compressed.quality)
    for segment, expected_segment in zip(report.segments, expected.segments, strict=True):
        assert (segment.rows, segment.verdict) == (expected_segment.rows, expected_segment.verdict)


@pytest.mark.parametrize(
    ("scenario", "is_streamed", "max_rate"),
    [
        ("distance, one row in fifty", True, 0.05),
        ("RMSE, every row", True, 0.05),
        # The bound is nearly exact here, with a true rate of 4% to 5%, so 100 trials need a binomial allowance.
        ("distance, every row", False, stats.binom.ppf(0.99, 100, 0.05) / 100),
    ],
)
@pytest.mark.slow
def test_verify_with_candidate_at_limit_is_rarely_confirmed(monkeypatch, tmp_path, scenario, is_streamed, max_rate):
    replace_config(monkeypatch, "evaluation.base_evaluator", max_row_count=256)
    if is_streamed:
        use_small_batches(monkeypatch)
    assert measure_confirmation_rate(tmp_path, scenario, 3000, trial_count=100) <= max_rate
    assert measure_confirmation_rate(tmp_path, scenario, 3000, trial_count=10, limit_fraction=0.1) >= 0.9


def test_verify_command_exit_codes_follow_verdict(classifier, tmp_path):
    def run_verify(candidate, row_count, *flags):
        dataset = save_npz(tmp_path, x=classifier.test_x[:row_count], y=classifier.test_y[:row_count])
        return run_cli("verify", classifier.model, candidate, "--dataset", dataset, *flags)

    result = run_verify(classifier.model, 3000, "--strict", "--report", tmp_path / "report.html")
    assert (result.exit_code, "confirmed on 3,000 test rows" in result.stdout) == (0, True)
    assert (tmp_path / "report.html").is_file()
    assert [run_verify(classifier.model, 60, *flags).exit_code for flags in ([], ["--strict"])] == [0, 5]
    result = run_verify(write_noisy_copy(classifier, tmp_path / "damaged.onnx", 0.3), 3000, "--json")
    output = json.loads(result.stdout)
    assert (result.exit_code, output["error"]["code"], output["report"]["verdict"]) == (
        4,
        "tolerance_not_met",
        "missed",
    )
    assert run_verify(tmp_path / "missing.onnx", 60).exit_code == 3
    for flags in (["--goal", "smallest"], ["--trust-labels"]):
        result = run_verify(classifier.model, 60, *flags)
        assert (result.exit_code, "is only for a search" in result.stderr) == (2, True)
