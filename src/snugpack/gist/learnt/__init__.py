"""``snugpack gist learn``: a few ordinary tokens for each tool, on a model that stays frozen."""
