"""What a job says about its result: the schema, how it is filled in, and its text and HTML forms."""
