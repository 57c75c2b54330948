"""Random and fixed transformations of the audio during optimization."""
