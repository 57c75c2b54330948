"""Speaker anonymization: resynthesis of the same words in a synthetic voice, and the McAdams baseline."""
