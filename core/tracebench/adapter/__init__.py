"""The interfaces that an integration implements, with one module for each job. docs/extending.md is the guide."""
