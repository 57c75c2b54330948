"""The built-in presets and the small data files that ship with streamguard."""
