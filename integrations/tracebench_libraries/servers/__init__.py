"""Support for servers: web servers that host a job, and model servers that a job calls."""
