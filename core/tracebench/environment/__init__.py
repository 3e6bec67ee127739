"""The runtime that a job runs on, and its global random state."""
