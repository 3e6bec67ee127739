"""Turn what a W&B run logged into evidence, whether it is read from folders or from a server."""
