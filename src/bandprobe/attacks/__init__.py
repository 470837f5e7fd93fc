"""Attacks: frozen recipes that hold no model and no budget."""
