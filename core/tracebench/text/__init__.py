"""Text that comes from users or goes to them: decoding it, masking its secrets, and printing it safely."""
