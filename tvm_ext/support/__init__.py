"""Plumbing that every layer may use: files, text tables and TVM's private API."""
