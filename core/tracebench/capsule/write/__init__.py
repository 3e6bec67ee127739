"""Record decisions, seal them into segments, and publish the segments."""
