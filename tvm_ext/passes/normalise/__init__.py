"""Rewrites that bring every way of writing an operator into one form."""
