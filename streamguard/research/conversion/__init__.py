"""Voice conversion models that act as cloners in evaluations."""
