"""The Python process that TraceBench runs in: its session, plugins, patches and installed libraries."""
