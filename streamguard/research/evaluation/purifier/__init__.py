"""The channel `purify`: a network that an attacker trains to remove a preset's perturbation."""
