"""Everyday damage to images, in batches and on their own device."""
