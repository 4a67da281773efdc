"""Covariances of an estimate, and the degrees of freedom that go with them."""
