"""Work on existing capsules: recovery, backfill, erasure, legal holds and garbage collection."""
