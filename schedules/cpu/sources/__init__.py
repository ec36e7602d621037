"""Where the operands of a product come from, and how they get into its layout."""
