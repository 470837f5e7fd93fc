"""Defences: each wraps a classifier and is a classifier."""
