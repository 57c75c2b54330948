"""Differentiable acoustic features."""
