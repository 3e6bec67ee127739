"""Keys and signed envelopes."""
