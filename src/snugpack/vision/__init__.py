"""Pictures as a model's input: their files, their tokens, and the tower that reads them."""
