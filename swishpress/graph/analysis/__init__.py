"""Read-only analyses of a graph: dense layers, coupled channels, residual blocks and size."""
