"""The parameters that each CPU kernel may take for a problem, ranked by their estimated time."""
