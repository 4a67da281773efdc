"""The model interface and the models that implement it."""
