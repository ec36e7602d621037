"""Writes a model as a library for C and C++ programs."""
