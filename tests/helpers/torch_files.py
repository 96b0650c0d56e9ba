"""Save PyTorch modules in each supported file format, and import them again."""

import warnings

import numpy as np
import torch

# torch no longer exports these two, though users' files still come from them.
from torch.jit._script import script
from torch.jit._trace import trace

from bench.harness import predict_outputs
from swishpress.files import File
from swishpress.graph.protos import serialize_to_bytes
from swishpress.importers.model_file import read_model


def save_module(file_format, module, inputs, path):
    """The formats that record a call use the first two rows of `inputs`."""
    with warnings.catch_warnings(action="ignore"), path.open("wb") as file:
        match file_format:
            case "state" | "legacy":
                torch.save(module.state_dict(), file, _use_new_zipfile_serialization=file_format == "state")
            case "module" | "legacy module":
                torch.save(module, file, _use_new_zipfile_serialization=file_format == "module")
            case "script":
                file.write(script(module).save_to_buffer())
            case "trace":
                file.write(trace(module, inputs[:2]).save_to_buffer())
            case "pt2" | "decomposed":
                program = torch.export.export(module, (inputs[:2].clone(),))
                torch.export.save(program if file_format == "pt2" else program.run_decompositions(), file)
    return path


def import_as_onnx(path):
    """Return the file's graph as ONNX bytes, in a list. A file of weights gives one graph for each possible chain."""
    content = read_model(File.from_path(path)).content
    graphs = [chain.build_graph("swish") for chain in content] if isinstance(content, list) else [content]
    return [serialize_to_bytes(graph) for graph in graphs]


def assert_import_matches_module(path, module, inputs):
    (onnx_bytes,) = import_as_onnx(path)
    expected = module.eval()(inputs).detach()
    np.testing.assert_allclose(predict_outputs(onnx_bytes, inputs.numpy()), expected, rtol=1e-4, atol=1e-5)


def rename_linear_layers(mlp, layer_names):
    """Return the state dict of `mlp`, an nn.Sequential with Linear layers at its even indices, under `layer_names`."""
    return {
        f"{layer_name}.{key}": tensor
        for layer_name, layer in zip(layer_names, mlp[::2], strict=True)
        for key, tensor in layer.state_dict().items()
    }
