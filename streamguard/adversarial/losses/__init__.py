"""The speaker, perceptual and ASR feature losses."""
