"""Finding the maximum, and checking that it supports inference."""
