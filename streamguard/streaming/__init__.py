"""Real-time protection of a microphone (`live`) or of raw samples (`pipe`), and monitoring of the result."""
