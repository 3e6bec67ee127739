"""The rules that find evidence in a run's params, files and tables. All trackers share them."""
