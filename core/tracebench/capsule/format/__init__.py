"""The stored formats of a capsule. Nothing here reads or writes a file."""
