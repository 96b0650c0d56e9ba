"""Convert PyTorch files to ONNX graphs. The files are parsed as data, and no code in them is executed."""
