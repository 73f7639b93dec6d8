"""Tools, dialogues and calls, from the layouts that they come in."""
