"""The evidence record: the components that each decision needs, and the state that each was found in."""
