"""Evaluation of presets on a corpus."""
