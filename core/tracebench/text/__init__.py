"""Text from and for users: decoding files, masking secrets and printing safely."""
