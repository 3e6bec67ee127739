"""Locate, open, verify, search and export capsules."""
