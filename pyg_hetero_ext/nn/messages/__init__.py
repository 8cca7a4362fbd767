"""A user's own ``message``, run without storing a row for each edge where that is possible."""
