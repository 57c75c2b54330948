"""GhostVec: fine-tuning and audit of an ASR model with speaker tokens."""
