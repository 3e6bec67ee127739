"""The evidence record, and the rules for finding it that all trackers share."""
