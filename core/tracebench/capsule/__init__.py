"""Recording decisions, sealing them into capsules, and all that is done with a capsule afterwards."""
