"""The rules that find evidence in the params, files and tables of a run. All trackers share them."""
