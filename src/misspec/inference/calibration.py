"""The constants that move a p-value, an interval or a verdict, and that no theorem fixes.

Each section names the scripts in studies/ that measure the error rates its constants give, to be run again
after any change. A constant that is called a convention was set by no study. Limits on memory and time stay
with their code, unless they decide which method gives the p-value.
"""

# The jackknife and its degrees of freedom: studies/coverage.py and studies/error_rates.py.

HIGH_LEVERAGE = 0.02
"""Units of less leverage are too small a part of any variance to make it noisy."""
MOST_NONCONCAVE_LEVERAGE = 0.8
"""Where the likelihood is not concave, one step can overshoot without limit. This caps the inflation at 5."""
SATTERTHWAITE_DF_FACTOR = 1.5
"""The jackknife errs high where units are few. That is worth this factor on the degrees of freedom."""
MOST_COVARYING_UNITS = 23
"""Covariances count only between units that each hold over one part in this many of the variance."""
NEGLIGIBLE_DF_NOISE = 0.04
"""The nominal degrees of freedom stand unless restrictions / df rises by this, about a point of level."""
WELCH_MANY_GROUPS_FACTOR = 4 / 3
"""Welch's rule is too hopeful for three or more groups of few clusters, so its df is divided by this."""

# Time series. These are conventions.

MOST_AUTOCORRELATION = 0.97
"""The cap on the autocorrelation that chooses HAC's lags (Andrews and Monahan 1992)."""
BARTLETT_BANDWIDTH_FACTOR = 1.1447
"""The constant of the best bandwidth for Bartlett's window (Andrews 1991)."""
ROWS_PER_AUTOMATIC_LAG = 4
"""The automatic choice takes at most one lag for this many rows."""
BARTLETT_DF_FACTOR = 1.5
"""A long-run variance has this many degrees of freedom for each lags + 1 rows."""

# The bootstrap. These are conventions. studies/coverage.py measures the intervals.

MOST_FAILED_RESAMPLE_SHARE = 0.025
"""Failures tend to be the extreme resamples, so this share could be a whole tail of a 95% interval."""
AGREEING_ERROR_RATIO = 1.15
"""Errors within this factor of the bootstrap's agree with it. It moves a 95% interval to 91% or 97.6%."""
