"""HD-Gist."""
