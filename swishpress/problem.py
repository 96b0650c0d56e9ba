"""Load the user's model and dataset, match them to each other, and validate them before any compression."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from swishpress.api.errors import format_names
from swishpress.api.options import DEFAULT_TOLERANCE, Options
from swishpress.api.report import JobKind
from swishpress.data.dataset import Dataset, read_datasets
from swishpress.data.feeding import (
    describe_feeding,
    fit_signature,
    require_missing_values_handled,
    requires_single_row_calls,
)
from swishpress.data.labels import Labels, read_labels, select_labelled_head
from swishpress.data.roles import list_columns_on_error
from swishpress.data.splits import Split, split_rows, use_all_rows_for_test
from swishpress.data.token_labels import read_token_labels
from swishpress.evaluation.architecture import infer_mlp_architecture
from swishpress.evaluation.base_evaluator import EvaluationCriteria
from swishpress.evaluation.data_checks import (
    find_constant_columns,
    require_finite_outputs,
    require_informative_outputs,
    select_rows_covering_classes,
)
from swishpress.evaluation.evaluator import Evaluator
from swishpress.evaluation.run_errors import diagnose_run_errors
from swishpress.evaluation.verifier import Verifier
from swishpress.execution.runner import OnnxRunner, Predictor
from swishpress.files import File, JobFiles, ModelFile
from swishpress.graph.heads import follows_sigmoid_or_softmax, is_probability
from swishpress.graph.model import ModelGraph
from swishpress.graph.signature import Array, Inputs, select_rows
from swishpress.importers.model_file import ImportedModel, read_model
from swishpress.methods.ranks import RankPlan
from swishpress.original import Original
from swishpress.planning import DEFAULT_SPLIT_CORE_COUNT, count_evaluation_rows
from swishpress.tasks.assign import HeadInfo, TaskSet, assign_tasks
from swishpress.tasks.language import NextToken
from swishpress.tasks.limits import apply_limits_to_training, create_limit_tasks

SOURCE_HASH_KEY = "swishpress.source_sha256"


@dataclass(frozen=True)
class ProblemConfig:
    # The tasks are inferred from the original's outputs on a sample of this many MACs, within this range of rows.
    sample_macs: float = 5e10
    # A wide output lowers the number of rows until they have this many output values.
    sample_value_count: int = 2**21
    min_sample_size: int = 1024
    max_sample_size: int = 4096
    # For a large model, it is further limited to this fraction of the test split's size, but not below the next value.
    max_sample_fraction: float = 1 / 8
    min_large_model_sample_size: int = 10


CONFIG = ProblemConfig()


@dataclass(frozen=True)
class Problem:
    """The original model with its data.

    Attributes:
        file: The graph as it was sent, which is the baseline for latency and size. `model` and `runner` have inlined
            functions and canonical matrix products, so `file` may lack their inner value names.
        get_tasks: Returns the tasks at any tolerance.
        onnx_files: The uploaded ONNX file and its external data. It is empty for a PyTorch model.
        tokens_per_row: The mean number of unmasked tokens in a row, if the model has an attention mask.
        vectors_per_row: The mean number of vectors that one row sends through the first layer.
        macs_per_vector: See `Original`.
    """

    model: ModelGraph
    file: ModelFile
    runner: OnnxRunner
    rank_plan: RankPlan
    dataset: Dataset
    labels: Labels | None
    split: Split
    split_core_count: int
    tasks: TaskSet
    get_tasks: Callable[[float], TaskSet]
    constant_columns: list[str]
    assumptions: list[str]
    warnings: list[str]
    onnx_files: list[File]
    tokens_per_row: int | None
    vectors_per_row: int
    macs_per_vector: int

    @property
    def source_hash(self) -> str:
        return self.model.onnx.metadata_props[SOURCE_HASH_KEY]

    def get_inputs(self, row_indices: Array) -> Inputs:
        return select_rows(self.dataset.inputs, row_indices)

    def create_evaluator(
        self,
        options: Options,
        vectors_per_row: int = 1,
        tolerance: float | None = None,
        *,
        device_baseline: Predictor | None = None,
    ) -> Evaluator:
        """`tolerance` replaces that of `options`."""
        tasks = self.get_tasks(tolerance or options.effective_tolerance)
        macs_per_row = self.macs_per_vector * vectors_per_row
        return Evaluator(
            self.runner, tasks, self.dataset, self.split, _create_criteria(options), macs_per_row, device_baseline
        )

    def create_verifier(self, options: Options) -> Verifier:
        macs_per_row = self.macs_per_vector * self.vectors_per_row
        criteria = _create_criteria(options)
        return Verifier(self.runner, self.tasks, self.dataset, self.split, criteria, macs_per_row, self.labels)


def _create_criteria(options: Options) -> EvaluationCriteria:
    has_default_tolerance = options.tolerance in (None, DEFAULT_TOLERANCE)
    return EvaluationCriteria(options.seed, options.derivative_tolerance, has_default_tolerance)


def load_problem(files: JobFiles, options: Options, split_core_count: int = DEFAULT_SPLIT_CORE_COUNT) -> Problem:
    return build_problem(read_model(files.model, files.model_data), files, options, "compress", split_core_count)


def build_problem(
    source: ImportedModel,
    files: JobFiles,
    options: Options,
    kind: JobKind,
    split_core_count: int = DEFAULT_SPLIT_CORE_COUNT,
) -> Problem:
    """`source` is the content of `files.model`. For `split_core_count`, see `planning.count_split_cores`."""
    prepare_original = Original.prepare_verification if kind == "verify" else Original.prepare_compression
    activation = options.activation or "swish"
    original = prepare_original(source.get_graph(activation), options, source.unmodified_graph)
    # A model that onnxruntime cannot load is rejected before the dataset is read.
    original.runner.get_session()

    dataset = read_datasets(files.dataset, files.eval_dataset, original.model.signature, options)
    if kind == "compress":
        original = original.skip_failing_branches(dataset, options)
    with diagnose_run_errors(original.runner, dataset):
        signature, vectors_per_row = fit_signature(original.model, original.runner, dataset)
        original = original.replace_signature(signature)
        token_labels, sequences = read_token_labels(original.model, original.runner, dataset, options)
        original = original.replace_signature(replace(signature, sequences=sequences))
        if original.model.heads:
            require_missing_values_handled(original.model, dataset)
        dataset, label_notes = _drop_unusable_labels(original.model, dataset)
        heads, head_widths = _describe_heads(original, dataset)
    labels = token_labels or read_labels(dataset, head_widths, options)
    macs_per_row = original.macs_per_vector * vectors_per_row
    max_split_size = count_evaluation_rows(macs_per_row, options.time_budget, split_core_count)
    # The tasks are inferred from the reference rows. A search must not see the test rows, even through its tasks.
    if kind == "verify":
        split = use_all_rows_for_test(dataset, labels, options.seed)
        reference_indices = split.test_indices
    else:
        split = split_rows(dataset, labels, options.seed, sum(head_widths), max_split_size)
        reference_indices = np.concatenate([split.validation_indices, split.train_indices])
    sample_indices = _select_sample(reference_indices, labels, macs_per_row, max_split_size, sum(head_widths))
    sample_inputs = select_rows(dataset.inputs, sample_indices)

    notes = [*source.notes, *label_notes, *describe_feeding(original.model)]
    with list_columns_on_error(dataset.roles):
        if source.chains:
            chain = infer_mlp_architecture(source.chains, options, dataset, labels, reference_indices)
            if chain is not source.chains[0]:
                original = prepare_original(chain.build_graph(activation), options, None)
            evidence = "as activation says" if options.activation else "which the labels confirm"
            notes.insert(
                0,
                f"The file holds weights alone. It was read as a plain chain with {activation}, {evidence}, and "
                f"nothing after the last layer: {chain.describe_steps(activation)}.",
            )
        elif options.activation:
            notes.append("activation was not needed, since the file says which it has.")
        with diagnose_run_errors(original.runner, dataset):
            sample_outputs = require_finite_outputs(original.runner(sample_inputs), dataset, sample_indices)
    if original.model.signature.fixed_batch_size and not requires_single_row_calls(original.model.signature, dataset):
        original = original.try_dynamic_batch(sample_inputs, sample_outputs)
    model = original.model

    @functools.cache
    def get_tasks(tolerance: float) -> TaskSet:
        next_token_task = None
        if sequences.logits_output:
            tokens = dataset.inputs[str(sequences.token_input)]
            next_token_task = NextToken(sequences, tokens, sample_outputs, tolerance)
        tasks = assign_tasks(
            heads, model.decisions, labels, sample_outputs, sample_indices, tolerance, next_token_task, sample_inputs
        )
        apply_limits_to_training(tasks, options.limits)
        return replace(tasks, evaluation_tasks=tasks.evaluation_tasks + create_limit_tasks(tasks, options.limits))

    tasks = get_tasks(options.effective_tolerance)
    with list_columns_on_error(dataset.roles):
        warnings = require_informative_outputs(tasks, heads, sample_outputs, dataset, sample_indices)
    notes += [*dataset.roles.notes, *tasks.notes]
    if labels and labels.classes and not options.classes:
        notes.append(f"The model's classes were taken to be, in order, {format_names(labels.classes)}.")
    if split.cluster_kind == "blocks":
        treatment = (
            "each long block of them counts as one sample" if kind == "verify" else "they were split in long blocks"
        )
        notes.append(f"Consecutive rows are similar, as in a trajectory, so {treatment}.")
    model.onnx.metadata_props[SOURCE_HASH_KEY] = files.model.sha256
    all_indices = reference_indices if kind == "verify" else np.concatenate([reference_indices, split.test_indices])
    return Problem(
        model=model,
        file=original.sent_file,
        runner=original.runner,
        rank_plan=original.rank_plan,
        dataset=dataset,
        labels=labels,
        split=split,
        split_core_count=split_core_count,
        tasks=tasks,
        get_tasks=get_tasks,
        constant_columns=find_constant_columns(dataset, all_indices, sequences),
        assumptions=notes,
        warnings=warnings,
        onnx_files=source.onnx_files,
        tokens_per_row=vectors_per_row if sequences.mask_input else None,
        vectors_per_row=vectors_per_row,
        macs_per_vector=original.macs_per_vector,
    )


def _select_sample(
    row_indices: Array, labels: Labels | None, macs_per_row: int, max_split_size: int, output_width: int
) -> Array:
    affordable_count = min(CONFIG.sample_macs / macs_per_row, CONFIG.sample_value_count / max(1, output_width))
    row_count = int(np.clip(affordable_count, CONFIG.min_sample_size, CONFIG.max_sample_size))
    row_count = min(
        row_count, max(CONFIG.min_large_model_sample_size, int(CONFIG.max_sample_fraction * max_split_size))
    )
    return select_rows_covering_classes(labels.strata, row_indices, row_count) if labels else row_indices[:row_count]


def _drop_unusable_labels(model: ModelGraph, dataset: Dataset) -> tuple[Dataset, list[str]]:
    """Remove per-row labels if the model predicts per token, and return a note that says so."""
    sequences = model.signature.sequences
    if dataset.targets is None or sequences.tagged_output:
        return dataset, []
    if sequences.logits_output:
        reason = "the next tokens are the labels"
    elif not model.heads:
        reason = "the model outputs no scores. Its outputs were compared with the original's"
    elif set(model.head_names) <= set(sequences.sampled_token_counts):
        reason = "the model has outputs for each token, and they do not give one of its classes for each token"
    else:
        return dataset, []
    note = f"The labels {format_names(dataset.roles.targets)} were not used, since {reason}."
    return replace(dataset, targets=None, roles=replace(dataset.roles, targets=[])), [note]


def _describe_heads(original: Original, dataset: Dataset) -> tuple[list[HeadInfo], list[int]]:
    """Return the evaluated outputs and their widths. The one that the labels describe comes first."""
    model = original.model
    if not model.heads:
        return [], []
    sequences = model.signature.sequences
    outputs = original.runner(select_rows(dataset.inputs, slice(2)))
    layer_outputs = {use.output for layer in model.layers for use in layer.uses}
    heads = [
        HeadInfo(
            name,
            is_probability(value),
            value.is_graph_output(),
            follows_sigmoid_or_softmax(value, layer_outputs),
            name in sequences.sampled_token_counts,
        )
        for value in sorted(model.heads, key=lambda value: value.name in sequences.sampled_token_counts)
        for name in sequences.list_reduced_names(str(value.name))
        if name in outputs and name not in sequences.auxiliary_names
    ]
    widths = {head.name: outputs[head.name].shape[1] for head in heads}
    # Labels that are named after a discrete output describe the scores that it is computed from.
    aliases = {decision.name: decision.score_names[0] for decision in model.decisions if decision.score_names}
    labelled_name = sequences.logits_output or sequences.tagged_output or select_labelled_head(dataset, widths, aliases)
    heads.sort(key=lambda head: head.name != labelled_name)
    return heads, [widths[head.name] for head in heads]
