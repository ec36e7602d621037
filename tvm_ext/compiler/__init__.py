"""From a model and its options to a program, through the cache."""
