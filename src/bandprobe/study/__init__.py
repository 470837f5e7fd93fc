"""Grids of evaluations from one file, on one process or many."""
