"""Voice Guard (Li et al., IJCAI 2023) and its baselines."""
