"""Quantile residuals, and the patterns in them."""
