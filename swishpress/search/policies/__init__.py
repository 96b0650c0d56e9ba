"""Policies decide which trials to run, from the results of earlier ones. They build and train no model."""
