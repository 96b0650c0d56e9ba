"""The Celery worker: claim a job, run it in a sandboxed child process, and store the result."""
