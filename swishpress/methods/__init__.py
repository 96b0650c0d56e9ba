"""Compression methods, the calibration statistics that they share, and the allocator that combines them."""
