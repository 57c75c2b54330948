"""Training of the surrogate speaker encoders."""
