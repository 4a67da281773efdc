"""Regressions with normal random effects. The observation is the group."""
