"""Runs in W&B's folders on disk."""
