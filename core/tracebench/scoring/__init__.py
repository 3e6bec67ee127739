"""Score evidence at a horizon. Nothing here does I/O or reads the clock."""
