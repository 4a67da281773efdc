"""Covariances, tests and resampling: functions of the model interface alone."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, submodules=["wchi2"])[0]
