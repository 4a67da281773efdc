"""Regressions whose fixed effects are profiled out, and never written as dummies."""
