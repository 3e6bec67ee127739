"""Watch a job: its runs, and the calls of its models. Nothing here knows a tracker or a model library."""
