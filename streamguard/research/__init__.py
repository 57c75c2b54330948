"""Evaluation and paper reproductions. The product does not depend on this package."""
