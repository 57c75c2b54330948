"""Surrogate speaker encoders, attacked so that the perturbation transfers."""
