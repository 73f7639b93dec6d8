"""A folder of training images: their files, captions and repeats."""
