"""Audit many runs at once, with a queue of leased tasks, workers, and a cache of earlier audits."""
