"""Read and write a W&B run through its folders on disk, with no account or network."""
