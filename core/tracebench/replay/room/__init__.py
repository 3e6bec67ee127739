"""The clean room: a fresh, confined process in which a replay runs the user's own code."""
