"""Training of the prior encoders and the F0 controller of the anonymization systems."""
