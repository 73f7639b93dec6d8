"""Attention over runs, attached to stock models."""
