"""Source speaker leakage after voice conversion."""
