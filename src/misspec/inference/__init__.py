"""Covariances, tests and resampling: functions of the model interface alone."""
