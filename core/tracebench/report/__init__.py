"""The data of an audit's report, and its rendering in each format."""
