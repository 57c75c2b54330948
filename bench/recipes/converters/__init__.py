"""Training of the voice conversion models."""
