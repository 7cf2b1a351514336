"""From arrays to a surrogate. Start reading at `fit`."""
