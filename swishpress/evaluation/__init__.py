"""Decide whether a candidate may be delivered: data checks, confidence bounds, slices, and the final selection."""
