"""Results in words, tables and one self-contained page."""
