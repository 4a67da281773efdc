"""The bootstrap: draws, intervals, and Golden's check that the sample is large enough."""

from misspec.inference.bootstrap.draws import Bootstrap, bootstrap

__all__ = ["Bootstrap", "bootstrap"]
