"""The structure of an ONNX graph. Layer weights and runtimes belong to `execution` and `targets`."""
