"""Support for model libraries, one file for each. Nothing here knows a tracker, and it has no public names."""
