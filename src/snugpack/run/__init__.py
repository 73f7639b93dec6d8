"""A run's folder: its lock, recipe, checkpoints and result, and what it takes to go on from them."""
