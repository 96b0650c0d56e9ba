"""A label for each token, as in entity tagging, is evaluated against and trained on."""

import numpy as np
import onnx
import pytest
import torch
import transformers

import swishpress
from swishpress import Code
from tests.helpers.assertions import assert_compress_raises, decode_test_mask
from tests.helpers.transformer_models import (
    create_transformer,
    export_transformer,
    generate_transformer_rows,
    load_problem_and_objective,
    run_transformer,
)

ROW_COUNT = 1000
ROWS = generate_transformer_rows("bert", ROW_COUNT)
IS_TOKEN = ROWS["attention_mask"] > 0
TAGS = ["O", "B-PER", "I-PER"]


@pytest.fixture(scope="module")
def tagger_path(tmp_path_factory):
    encoder = create_transformer("classifier").bert
    module = transformers.BertForTokenClassification(encoder.config).eval()
    module.bert.load_state_dict(encoder.state_dict(), strict=False)
    module.classifier.weight.data *= 4
    logits = module(**{name: torch.from_numpy(values) for name, values in ROWS.items()}).logits
    module.classifier.bias.data -= logits[IS_TOKEN].mean(0).detach()
    return export_transformer("bert", tmp_path_factory.mktemp("tagger") / "model.onnx", module=module)


@pytest.fixture(scope="module")
def labels(tagger_path):
    """Classes that are sampled from the tagger's probabilities. The first token and the padding have none."""
    logits = run_transformer(tagger_path.read_bytes(), ROWS)[0]
    classes = (logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(2)
    classes[:, 0] = -100
    return np.where(IS_TOKEN, classes, -100)


def test_compress_reports_accuracy_of_labelled_test_tokens(tagger_path, labels):
    result = swishpress.compress(tagger_path, ROWS | {"labels": labels}, tolerance=0.1, step_budget=20)
    report = result.report
    assert (report.task, report.verdict) == ("classification", "confirmed")
    metrics = {check.metric for check in report.checks}
    assert {"accuracy", "balanced_accuracy", "log_loss", "divergence", "logit_distance"} <= metrics
    assert not any(metric.startswith("distance") for metric in metrics)

    is_scored = (labels >= 0) & decode_test_mask(report.data.held_out_mask, ROW_COUNT)[:, None]
    before, after = (
        (run_transformer(model, ROWS)[0].argmax(2) == labels)[is_scored].mean()
        for model in (tagger_path.read_bytes(), result.model)
    )
    assert report.original.quality["accuracy"] == pytest.approx(before)
    assert report.compressed.quality["accuracy"] == pytest.approx(after)
    assert next(check.change for check in report.checks if check.metric == "accuracy") == pytest.approx(before - after)


def test_training_loss_moves_only_labelled_tokens_toward_their_labels(tagger_path, labels):
    problem, objective = load_problem_and_objective(tagger_path, ROWS | {"labels": labels})
    teacher = objective.teacher
    rows = teacher.train_indices[:20]
    heads = teacher.network.map_head_names(teacher.compute_outputs(rows).outputs)
    task = problem.tasks.supervised_task
    targets = task.build_targets(heads, rows, label_fraction=1)
    logits = heads["output (tokens)"].clone().requires_grad_()
    task.compute_loss({"output (tokens)": logits}, targets, label_fraction=1, label_weight=1).backward()
    gradients = logits.grad.view(len(rows), -1, len(TAGS)).numpy()
    is_labelled = labels[rows] >= 0
    np.testing.assert_array_equal(gradients.argmin(2)[is_labelled], labels[rows][is_labelled])
    np.testing.assert_allclose(gradients[~is_labelled], 0, atol=1e-6)


def test_text_labels_are_read_in_order_of_classes(tagger_path, labels):
    text_labels = np.where(labels >= 0, np.array(TAGS)[labels.clip(0)], np.where(IS_TOKEN, "", "PAD"))
    problem, _ = load_problem_and_objective(tagger_path, ROWS | {"labels": text_labels}, classes=TAGS)
    np.testing.assert_array_equal(problem.labels.token_classes, labels.clip(-1))


def test_compress_with_unrelated_token_labels_is_dataset_mismatch(tagger_path, labels):
    wrong_labels = np.where(labels >= 0, (labels + 1) % 3, labels)
    assert (
        "guessing" in assert_compress_raises(Code.DATASET_MISMATCH, tagger_path, ROWS | {"labels": wrong_labels}).detail
    )


def test_token_labels_are_not_applied_to_hidden_states(transformer_paths, labels):
    problem, _ = load_problem_and_objective(transformer_paths["bert"], ROWS | {"labels": labels})
    assert problem.tasks.kind == "imitation"
    assert any("were not used" in note for note in problem.assumptions)


def test_verify_with_token_labels_rejects_tagger_that_lost_a_class(tagger_path, labels, tmp_path):
    model = onnx.load(tagger_path)
    bias = next(tensor for tensor in model.graph.initializer if tensor.name.endswith("classifier.bias"))
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) - np.float32([0, 0, 9]), bias.name))
    onnx.save(model, tmp_path / "candidate.onnx")
    report = swishpress.verify(tagger_path, tmp_path / "candidate.onnx", ROWS | {"labels": labels}, tolerance=0.05)
    accuracy = next(check for check in report.checks if check.metric == "balanced_accuracy")
    assert accuracy.change > accuracy.limit
    assert report.verdict != "confirmed"
