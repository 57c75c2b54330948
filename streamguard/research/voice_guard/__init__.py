"""Voice Guard (Li et al., IJCAI 2023) as published."""
