"""Files and rows into samples."""
