"""Match a table's columns to the model's inputs and labels, and split its rows for training, validation and test."""
