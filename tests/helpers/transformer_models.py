"""Tiny transformers with random weights, exported with torch's TorchScript exporter in the way that Optimum does."""

import warnings

import numpy as np
import torch
import transformers

from swishpress import Options
from swishpress.job_setup import prepare_search
from swishpress.problem import load_problem
from swishpress.staging import stage_input_files
from swishpress.targets.sessions import open_session
from swishpress.training.objective import Objective, ObjectiveSpec

VOCABULARY_SIZE = 96
HIDDEN_SIZE = 32
SEQUENCE_LENGTH = 10
HEAD_SIZE = 8
_KEY_VALUE_HEAD_COUNT = 2
# The number of tokens in the cache of the export's example input.
_PAST_LENGTH = 3
CACHE_NAMES = ("0.key", "0.value", "1.key", "1.value")

_BASE_CONFIG = {"hidden_size": HIDDEN_SIZE, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
_TEXT_CONFIG = {**_BASE_CONFIG, "vocab_size": VOCABULARY_SIZE, "max_position_embeddings": 32, "initializer_range": 0.08}
_FAMILIES = {
    "llama": (
        "LlamaForCausalLM",
        {**_TEXT_CONFIG, "num_key_value_heads": _KEY_VALUE_HEAD_COUNT, "tie_word_embeddings": True},
    ),
    "gpt2": ("GPT2LMHeadModel", {**_TEXT_CONFIG, "bos_token_id": 0, "eos_token_id": 0}),
    "bert": ("BertModel", _TEXT_CONFIG),
    "classifier": ("BertForSequenceClassification", {**_TEXT_CONFIG, "num_labels": 3, "initializer_range": 0.15}),
    "vit": ("ViTForImageClassification", {**_BASE_CONFIG, "image_size": 8, "patch_size": 4, "initializer_range": 0.08}),
}


def create_transformer(family):
    """Two thirds of each feed-forward block's neurons have small output weights, so that the model is compressible."""
    torch.manual_seed(0)
    class_name, config = _FAMILIES[family]
    model_class = getattr(transformers, class_name)
    module = model_class(model_class.config_class(**config)).eval()
    for name, parameter in module.named_parameters():
        if parameter.ndim != 2 or "head" in name or "wte" in name:
            continue
        # GPT-2 stores its matrices as [inputs, outputs], and the other families as [outputs, inputs].
        matrix = parameter.data if family == "gpt2" else parameter.data.T
        input_size, output_size = matrix.shape
        if output_size == HIDDEN_SIZE < input_size:
            matrix[input_size // 3 :] *= 0.01
    return module


def generate_transformer_rows(family, row_count, seed=0, *, pad_left=False):
    rng = np.random.default_rng(seed)
    if family == "vit":
        return {"pixel_values": rng.normal(size=(row_count, 3, 8, 8)).astype(np.float32)}
    lengths = rng.integers(3, SEQUENCE_LENGTH + 1, (row_count, 1))
    mask = (np.arange(SEQUENCE_LENGTH) < lengths).astype(np.int64)
    if pad_left:
        mask = mask[:, ::-1].copy()
    return {"input_ids": rng.integers(1, VOCABULARY_SIZE, mask.shape) * mask, "attention_mask": mask}


class _PositionalWrapper(torch.nn.Module):
    """Takes the inputs `input_names` by position, followed by the tensors of the key-value cache, if any."""

    def __init__(self, model, input_names):
        super().__init__()
        self.model = model
        self.input_names = input_names

    def forward(self, *inputs):
        arguments = dict(zip(self.input_names, inputs, strict=False))
        past = inputs[len(self.input_names) :]
        if not past:
            if self.model.can_generate():
                arguments["use_cache"] = False
            return self.model(**arguments)[0]
        cache = transformers.DynamicCache()
        for layer_index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer_index)
        result = self.model(**arguments, past_key_values=cache, use_cache=True)
        present = [tensor for layer in result.past_key_values.layers for tensor in (layer.keys, layer.values)]
        return result.logits, *present


def export_transformer(family, path, *, use_cache=False, fixed_batch_size=None, module=None):
    """`module` replaces the default module of `family`."""
    module = module or create_transformer(family)
    rows = generate_transformer_rows(family, fixed_batch_size or 2)
    example = {name: torch.from_numpy(values) for name, values in rows.items()}
    axes = {name: {0: "batch"} if family == "vit" else {0: "batch", 1: "sequence"} for name in example}
    cache_names = CACHE_NAMES if use_cache else ()
    if use_cache:
        example["attention_mask"] = torch.ones(2, _PAST_LENGTH + SEQUENCE_LENGTH, dtype=int)
        example["position_ids"] = _PAST_LENGTH + example["input_ids"] % 9
        axes |= {"attention_mask": {0: "batch", 1: "total"}, "position_ids": axes["input_ids"]}
        axes |= {f"{prefix}.{name}": {0: "batch", 2: prefix} for name in cache_names for prefix in ("past", "present")}
    past = [torch.randn(2, _KEY_VALUE_HEAD_COUNT, _PAST_LENGTH, HEAD_SIZE) for _ in cache_names]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _PositionalWrapper(module, list(example)).eval(),
            (*example.values(), *past),
            path,
            input_names=[*example, *(f"past.{name}" for name in cache_names)],
            output_names=["output", *(f"present.{name}" for name in cache_names)],
            dynamic_axes=None if fixed_batch_size else axes,
            dynamo=False,
        )
    return path


def run_transformer(model, inputs):
    """If the model takes `position_ids` or a cache that `inputs` lacks, they are those of a sequence's start."""
    session = open_session(model, 1)
    row_count = len(next(iter(inputs.values())))
    defaults = {}
    for value in session.get_inputs():
        if value.name.startswith("past"):
            defaults[value.name] = np.zeros((row_count, _KEY_VALUE_HEAD_COUNT, 0, HEAD_SIZE), np.float32)
        elif value.name == "position_ids":
            defaults[value.name] = (inputs["attention_mask"].cumsum(1) - 1).clip(0)
    return session.run(None, defaults | inputs)


def compute_log_probabilities(model, rows):
    """Return the log-probabilities of all tokens and of the actual next token, wherever neither token is padding."""
    is_scored = (rows["attention_mask"][:, 1:] & rows["attention_mask"][:, :-1]) > 0
    logits = torch.from_numpy(run_transformer(model, rows)[0]).double()
    log_probabilities = logits.log_softmax(2).numpy()[:, :-1][is_scored]
    next_tokens = rows["input_ids"][:, 1:][is_scored]
    return log_probabilities, log_probabilities[np.arange(len(next_tokens)), next_tokens]


def compute_mean_divergence(original_model, compressed_model, rows):
    """Return the mean KL divergence between the two models' next-token distributions."""
    expected, _ = compute_log_probabilities(original_model, rows)
    actual, _ = compute_log_probabilities(compressed_model, rows)
    return (np.exp(expected) * (expected - actual)).sum(1).mean()


def load_problem_and_objective(path, rows, device="cpu", **options):
    """Load the model and `rows` as a job does. The objective does not use labels."""
    options = Options(goal="smallest", **options)
    with stage_input_files(path, rows, None, None, None, options) as files:
        problem = load_problem(files, options)
    setup = prepare_search(problem, options, torch.device(device), accept=None)
    spec = ObjectiveSpec(setup.tolerance, vectors_per_batch=512, uses_labels=False)
    return problem, Objective(setup.teacher, spec, setup.plan)
