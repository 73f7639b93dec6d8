"""One loss to a file."""
