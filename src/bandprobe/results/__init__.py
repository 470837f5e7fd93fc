"""Typed records of what a run found, and the folders that hold them."""
