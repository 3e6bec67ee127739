"""The batch experiment: its plan, its evidence bundle, and their analysis."""
