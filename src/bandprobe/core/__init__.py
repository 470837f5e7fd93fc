"""Specs, the registry, per-image randomness, errors and safe writes."""
