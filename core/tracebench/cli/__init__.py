"""The command line. Each command imports its modules only when it runs, so that `--help` starts quickly."""
