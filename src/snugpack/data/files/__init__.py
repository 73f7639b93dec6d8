"""Finding files, and parsing them into rows."""
