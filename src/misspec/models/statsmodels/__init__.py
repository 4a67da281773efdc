"""The models of statsmodels fits. statsmodels itself is never imported."""
