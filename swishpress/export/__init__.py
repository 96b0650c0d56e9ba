"""Write a `Student` as an ONNX file."""
