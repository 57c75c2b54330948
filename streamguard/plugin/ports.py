"""The plug-ins' identifiers and port indices. Hosts store them in their sessions, so they cannot change."""

MONO_URI, STEREO_URI = "urn:streamguard:mono", "urn:streamguard:stereo"
STRENGTH_PORT, LATENCY_PORT = 0, 1
FIRST_AUDIO_PORT = 2  # One input for each channel, then one output for each channel.
