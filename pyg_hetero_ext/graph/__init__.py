"""From the caller's edges to a validated, sorted ``Topology``, and its cache."""
