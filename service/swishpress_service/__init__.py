"""The HTTP API. It stores files and database rows and never parses a model, so it runs without torch."""
