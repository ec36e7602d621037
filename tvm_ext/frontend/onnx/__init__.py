"""Reads ONNX files and converts their graphs."""
