"""Workloads for three pretrained transformers. Each has a dataset for the job, and test rows that no tool receives."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

from swishpress.graph.signature import Inputs, select_rows
from swishpress.importers.live_module import export_module

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MINILM = "Xenova/all-MiniLM-L6-v2"
# The number of tokens in each language-model row.
_WINDOW_LENGTH = 128
_TEST_WINDOW_COUNT = 64
# Sentences are padded or truncated to this number of tokens.
_SENTENCE_LENGTH = 32
# The number of SST-2 test sentences that are withheld from the job.
_TEST_SENTENCE_COUNT = 620


@dataclass(frozen=True)
class TextWorkload:
    name: str
    model: Path
    dataset: Inputs
    eval_dataset: Inputs | None
    test_rows: Inputs


def load_language_model() -> torch.nn.Module:
    module: torch.nn.Module = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return module.eval()


def load_smollm2_workload(text_directory: Path, cache_directory: Path) -> TextWorkload:
    """The test rows are the last windows of WikiText-2, so most of the dataset comes from other articles."""
    corpus = gzip.decompress((text_directory / "wikitext2.txt.gz").read_bytes()).decode()
    token_ids = np.array(transformers.AutoTokenizer.from_pretrained(SMOLLM2)(corpus, verbose=False)["input_ids"])
    window_count = len(token_ids) // _WINDOW_LENGTH
    rows = {"input_ids": token_ids[: window_count * _WINDOW_LENGTH].reshape(window_count, _WINDOW_LENGTH)}
    model_path = cache_directory / "smollm2.onnx"
    if not model_path.exists():
        export_module(load_language_model(), select_rows(rows, slice(2)), model_path)
    dataset = select_rows(rows, slice(-_TEST_WINDOW_COUNT))
    test_rows = select_rows(rows, slice(-_TEST_WINDOW_COUNT, None))
    return TextWorkload("smollm2", model_path, dataset, None, test_rows)


def _load_sst2(text_directory: Path, split: str, model_name: str) -> Inputs:
    """Return the shuffled sentences of an SST-2 `split`, tokenized for `model_name`, with their labels."""
    content = gzip.decompress((text_directory / f"sst2_{split}.tsv.gz").read_bytes()).decode()
    records = [line.split("\t") for line in content.splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    sentences = [sentence for sentence, _ in records]
    encoding = tokenizer(sentences, padding="max_length", truncation=True, max_length=_SENTENCE_LENGTH)
    rows = {name: np.array(encoding[name]) for name in ("input_ids", "attention_mask")}
    rows["label"] = np.array([int(label) for _, label in records])
    return select_rows(rows, np.random.default_rng(0).permutation(len(records)))


def load_distilbert_workload(text_directory: Path, cache_directory: Path) -> TextWorkload:
    """The model was fine-tuned on SST-2's train split, so `eval_dataset` comes from the test split."""
    train_split = _load_sst2(text_directory, "train", _DISTILBERT)
    test_split = _load_sst2(text_directory, "test", _DISTILBERT)
    model_path = cache_directory / "distilbert.onnx"
    if not model_path.exists():
        module = transformers.AutoModelForSequenceClassification.from_pretrained(_DISTILBERT)
        export_module(module, {name: train_split[name][:2] for name in ("input_ids", "attention_mask")}, model_path)
    eval_dataset = select_rows(test_split, slice(-_TEST_SENTENCE_COUNT))
    test_rows = select_rows(test_split, slice(-_TEST_SENTENCE_COUNT, None))
    return TextWorkload("distilbert", model_path, train_split, eval_dataset, test_rows)


def load_minilm_workload(text_directory: Path) -> TextWorkload:
    train_split = _load_sst2(text_directory, "train", _MINILM)
    test_split = _load_sst2(text_directory, "test", _MINILM)
    for rows in (train_split, test_split):
        rows["token_type_ids"] = np.zeros_like(rows["input_ids"])
        del rows["label"]
    return TextWorkload("minilm", Path(hf_hub_download(_MINILM, "onnx/model.onnx")), train_split, None, test_split)
