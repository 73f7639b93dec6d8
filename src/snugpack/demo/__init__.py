"""``snugpack demo``: the same run twice, padded and packed."""
