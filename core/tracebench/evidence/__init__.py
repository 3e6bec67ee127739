"""The evidence record: the components that each decision needs, and how well each is kept."""
