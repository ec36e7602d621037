"""Where the sums of a product go."""
