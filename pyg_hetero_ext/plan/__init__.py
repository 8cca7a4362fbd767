"""From the caller's graph to validated index structures, and their cache."""
