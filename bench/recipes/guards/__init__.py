"""Training of the shipped guard networks."""
