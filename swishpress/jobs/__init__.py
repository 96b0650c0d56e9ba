"""Code shared by the API and the workers: settings, the job table, the object store and the queue."""
