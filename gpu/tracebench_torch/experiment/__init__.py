"""The engine of the batch experiment."""
