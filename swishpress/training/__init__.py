"""Train a student: its batches, its loss and its optimizers."""
