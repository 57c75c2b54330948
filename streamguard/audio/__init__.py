"""Audio files, sample arrays and speech detection."""
