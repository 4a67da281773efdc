"""Tests and intervals for the parameters and for functions of them."""
