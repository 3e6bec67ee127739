"""Finds, reads, masks and later imports the user's own source code, for everything that stores it in a capsule.

Three things store source, and differ only in how much of it they take:

- `model_code` takes whole modules, for a pickled model.
- `excerpt` takes single classes and functions, for a torch model.
- `tracebench.application` takes whole modules and lists the top-level `statements` to run, for a whole decision.

They share the rest: `ownership` tells the user's code from libraries, `loaded_files` keeps source as it was imported,
`modules` reads it, `bytecode` lists its imports, `masking` removes its secrets, and `importer` imports it in a replay.
"""
