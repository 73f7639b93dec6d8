"""An objective turns a step into passes, and a pass into a weighted loss."""
