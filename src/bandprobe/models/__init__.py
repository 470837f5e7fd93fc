"""The boundary where models come in."""
