"""Synthetic training data: infrared demo scenes, and the training sets of the shipped Sentinel models."""
