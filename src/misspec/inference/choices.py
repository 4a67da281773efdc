"""Names that procedures accept. They are here so that the command can list them without importing NumPy."""

COVARIANCES = ("jackknife", "sandwich", "hc1", "hc2", "hc3", "hac", "hessian", "opg")
"""The choices of `cov`."""
CLASSICAL_COVARIANCES = ("hessian", "opg")
"""Those that hold only if the model is right."""
COMPARISON_METHODS = ("auto", "shi", "two_step", "vuong", "robust_lr", "wilks")
"""The tests that `compare` can be asked for."""
