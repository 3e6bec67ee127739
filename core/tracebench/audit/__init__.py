"""Turn a run's evidence and capsules into an audit."""
