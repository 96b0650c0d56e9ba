"""Run one job on a decoder with 2.3 GB of random weights. Both the input and the result use ONNX external data."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

from bench.text import TextWorkload
from bench.transformers import run_compress_command
from swishpress.importers.live_module import export_module

_VOCABULARY_SIZE = 360_000
# The embedding has most of the weights, which keeps the result above 2 GiB and the job short.
_LLAMA_CONFIG = {
    "vocab_size": _VOCABULARY_SIZE,
    "hidden_size": 1536,
    "intermediate_size": 2048,
    "num_attention_heads": 12,
    "num_hidden_layers": 2,
    "tie_word_embeddings": True,
}


def main(directory: Path) -> None:
    torch.manual_seed(0)
    token_ids = np.random.default_rng(0).integers(_VOCABULARY_SIZE, size=(200, 8))
    config = transformers.LlamaConfig.from_dict(_LLAMA_CONFIG)
    model_path = export_module(
        transformers.LlamaForCausalLM(config), {"input_ids": token_ids[:2]}, directory / "model.onnx"
    )
    rows = {"input_ids": token_ids}
    workload = TextWorkload("large", model_path, rows, None, rows)
    result_path = run_compress_command(workload, directory, "--rank-ratio=0.3", "--tolerance=1", "--time-budget=120")
    print({path.name: path.stat().st_size for path in directory.iterdir()})
    print("Logits:", onnxruntime.InferenceSession(result_path).run(None, {"input_ids": token_ids[:1]})[0].shape)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name:
        main(Path(directory_name))
