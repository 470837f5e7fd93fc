"""Crafting, judging, and what a run leaves behind."""
