"""Correct inference from a wrong probability model."""
