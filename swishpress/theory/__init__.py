"""Theorem 4.1 of Li, Li, Wang and Tang (2025): a low-rank Swish network for a smooth function, with no training."""

from swishpress.theory.construction import Construction, construct

__all__ = ["Construction", "construct"]
