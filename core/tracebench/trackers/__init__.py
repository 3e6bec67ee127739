"""The interface that an experiment tracker, such as MLflow or W&B, implements.

To add a tracker, write these classes, and list the first in the entry-point group `tracebench.trackers`:

- `Tracker` (interface.py) turns a *locator*, the text with which a user names a run, into an open run.
- `TrackedRun` (runs.py) reads one run's evidence, and keeps TraceBench's files and labels on that run.
- `Scope` (scope.py) lists many runs, such as an experiment's. Without one, commands take one run at a time.
"""
