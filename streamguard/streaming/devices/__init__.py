"""Audio device discovery and routing, through PortAudio or a PulseAudio or PipeWire server."""
