"""Whole decisions: recording one with the code, start-up and state that it needs, and running it again from those."""
