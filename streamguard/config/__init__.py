"""Presets, anonymization systems and profiles, validated as they are loaded."""
