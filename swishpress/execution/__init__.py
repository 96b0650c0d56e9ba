"""Run a model: the `Student` in the torch interpreter, and ONNX files in onnxruntime."""
