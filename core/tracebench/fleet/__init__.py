"""Many runs at once: the queue and its leases, the workers, and what one pass keeps for the next."""
