"""Structured pruning: channels, attention heads and residual blocks."""
