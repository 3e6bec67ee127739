"""The settings, from flags, TRACEBENCH_* variables and files."""
