"""Capsules: their format, and how they are written, read and maintained."""
