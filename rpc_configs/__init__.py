"""The device files that can be used by name."""
