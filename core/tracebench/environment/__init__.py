"""The environment that a job runs in: its Python, packages, variables, files and global random state."""
