"""Describes operators and their neighbours as problems, and chooses implementations."""
