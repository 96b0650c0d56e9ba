"""Importers: a model file of any supported format becomes an ONNX graph, and a table becomes blocks of arrays."""
