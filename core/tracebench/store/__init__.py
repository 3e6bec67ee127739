"""Storage for bytes: folders, buckets, content-addressed blobs and crash-safe writes."""
