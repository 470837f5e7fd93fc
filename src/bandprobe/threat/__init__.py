"""What an attacker may do: a norm, a budget and a frequency band."""
