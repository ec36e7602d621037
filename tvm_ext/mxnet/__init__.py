"""MXNet's predictor, over compiled models."""
