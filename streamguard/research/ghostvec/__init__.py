"""GhostVec: extraction of speaker embeddings from an ASR model."""
