"""Serving targets: what a result costs, and which formats it may use, where it will run."""
