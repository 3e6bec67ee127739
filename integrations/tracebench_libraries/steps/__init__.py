"""One instrumentor for each library whose calls are steps of a decision."""
