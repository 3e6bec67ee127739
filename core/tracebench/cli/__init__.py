"""The command line: it parses, calls one function, and prints. Commands import their work when they run."""
