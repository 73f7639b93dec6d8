"""Folders of images and captions, as people really keep them. Nothing here writes to them."""
