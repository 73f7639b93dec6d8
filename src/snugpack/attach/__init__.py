"""The parts of a stock model that a pass swaps or reads: its attention, mixers, head, hooks and checkpointing."""
