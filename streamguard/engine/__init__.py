"""Block-based audio processing without torch: the Processor contract, the shaper, guard, disguise and limiter."""
