"""Read and write a W&B run through its server."""
