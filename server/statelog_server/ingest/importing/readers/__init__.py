"""One reader for each format. base.py says what a reader does, and ../formats.py lists them."""
