"""``snugpack bench``, and the measuring that it shares with ``benchmarks/``."""
