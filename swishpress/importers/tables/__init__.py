"""Readers that open CSV, JSON Lines, Parquet, xlsx, NPZ and NPY files as a `Table`."""
