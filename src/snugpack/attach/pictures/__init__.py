"""Passes and calls with pictures."""
