"""What evidence is worth at a horizon. Pure: no I/O and no clock."""
