"""TraceBench's W&B adapter. It has no public names: core finds it through its entry point."""
