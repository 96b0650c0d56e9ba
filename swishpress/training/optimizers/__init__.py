"""Optimizers, and the reparametrization in which they work."""
