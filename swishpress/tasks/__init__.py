"""Prediction tasks. A task covers some output columns, and defines their training loss and their per-row scores."""
