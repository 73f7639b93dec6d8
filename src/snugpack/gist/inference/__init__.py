"""Compressing tools, and writing calls from the result."""
