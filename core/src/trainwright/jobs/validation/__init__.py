"""Checks whether a workspace can be trained, without loading a model."""
