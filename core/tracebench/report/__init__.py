"""One audit, as data and drawn in each format."""
