"""Recipes for the weights and audio files that ship with the package."""
