"""What an attacker may use in the place of a model: a fast copy, and repaired gradients."""
