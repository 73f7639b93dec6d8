"""Forests, passes, packs and buckets: pure functions on NumPy arrays. No torch, no I/O."""
