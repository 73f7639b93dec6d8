"""What each command does with a recipe."""
