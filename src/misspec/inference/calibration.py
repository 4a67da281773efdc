"""The constants that move a p-value, an interval or a verdict, and that no theorem fixes.

Each section names the scripts in studies/ that measure the error rates its constants give, to be run again
after any change. A constant that is called a convention was set by no study. Limits on memory and time stay
with their code, unless they decide which method gives the p-value.
"""

# The jackknife and its degrees of freedom: studies/real_data.py, on its tuning half, and studies/coverage.py.

HIGH_LEVERAGE = 0.02
"""Units of less leverage are too small a part of any variance to make it noisy."""
HEAVY_LEVERAGE = 0.25
"""A unit with more, in some direction, is refitted."""
LEAVE_OUT_WORK = 200_000
"""The most work for those refits, counted as for `check`. It limits them in large fits. A convention."""
EXTREME_LEVERAGE = 0.9
"""With more, one step inflates a pull tenfold, so the unit is refitted whatever the work. A convention."""
MOST_EXTREME_UNITS = 8
"""Up to this many are. A convention."""
MOST_NONCONCAVE_LEVERAGE = 0.8
"""Where the likelihood is not concave, one step can overshoot without limit. This caps the inflation at 5."""
SATTERTHWAITE_DF_FACTOR = 1.5
"""The jackknife errs high where units are few. That is worth this factor on the degrees of freedom."""
MOST_COVARYING_UNITS = 23
"""Covariances count only between units that each hold over one part in this many of the variance."""
NEGLIGIBLE_DF_NOISE = 0.04
"""The nominal degrees of freedom stand unless restrictions / df rises by this, about a point of level."""
FEWEST_DF = 1.0
"""A variance that rests on one unit has this many, and none has fewer."""
MOST_DISPERSION_SLOPE = 1.25
"""Of Cox and Reid's adjustment, for each coefficient. A normal regression's is 1, and a slope far above that
comes from a coefficient that is barely identified. A convention."""
NEGLIGIBLE_DISPERSION_BIAS = 0.05
"""A dispersion's bias is left alone below about this many standard errors. A convention."""
SMALL_SAMPLE_ROWS_PER_PARAMETER = 100
"""With more, a joint test's small-sample factor moves its level by under half a point, and is left out."""
WELCH_MANY_GROUPS_FACTOR = 4 / 3
"""Welch's rule is too hopeful for three or more groups of few clusters, so its df is divided by this."""

# Absorbed effects: studies/panels.py.

MOST_CROSSING_LEVERAGE = 0.1
"""Units count as independent if the effects that they share have no more leverage in a row. A convention."""
FEWEST_EFFECT_DF = 0.5
"""An effect with fewer degrees of freedom rests on one unit, and has no error. A convention."""
FEWEST_EFFECT_SOLUTIONS, EFFECT_SOLUTION_CELLS = 64, 2**23
"""The errors of effects take at least so many solutions, and more until those times the rows reach the
second. Their noise comes off the degrees of freedom. A convention."""
MOST_AVERAGE_BIAS_LEFT = 1.25
"""An average's correction in standard errors, times 1/T plus the share of rows that were dropped as certain.
A third to a half of this much bias is usually left."""
CHANCE_LEAD_DOUBT = 1.5
"""The bias left in a likelihood ratio can be this times its correction, which is added to its error."""
CENTRING_DRAWS, CENTRING_CELLS = (4, 16), 2**20
"""The fewest and most data sets on which `check` is centred, and the rows in all that decide between them."""
NEAR_SCORE = 0.3
"""In those, each level's score is within so many standard errors of the data's."""

# Time series: studies/time_series.py.

FEWEST_BLOCKS = 8
"""A series is cut into at least so many blocks. With fewer, a joint test of a few slopes has no power."""
BLOCK_COUNT_FACTOR = 0.4
"""And into at most this times n^(2/3), the degrees of freedom of Lazarus, Lewis, Stock and Watson (2018)."""
MOST_BLOCKS = 512
"""More would shorten no interval. A convention."""
MISSED_VARIANCE_SHARE = 0.1
"""Between those limits, blocks are so long that they miss this share of the most persistent variance."""
SPANS_PER_BLOCK = 6
"""Persistence is measured between spans of time, at least so many to the shortest block."""
MOST_AUTOCORRELATION = 0.97
"""The cap on the autocorrelation of those spans (Andrews and Monahan 1992). A convention."""
FEWEST_BLOCKS_TO_AGREE = 20
"""A bootstrap cannot vouch for a series that has room for fewer independent blocks."""
BARTLETT_DF_FACTOR = 1.5
"""A long-run variance has this many degrees of freedom for each lags + 1 rows."""

# Random effects

MOST_BOUNDED_BIAS = 2.0
"""In classical errors, the furthest that the interval of a bounded dispersion is moved. It is a guard."""
NORMAL_EFFECTS_LEVEL = 0.01
"""After a rejection, the chance of saying that normal effects do not look normal. It is a convention."""

# The bootstrap. These are conventions. studies/coverage.py measures the intervals.

MOST_FAILED_RESAMPLE_SHARE = 0.025
"""Failures tend to be the extreme resamples, so this share could be a whole tail of a 95% interval."""
AGREEING_ERROR_RATIO = 1.15
"""Errors within this factor of the bootstrap's agree with it. It moves a 95% interval to 91% or 97.6%."""

# Averages over rows. This is a convention. studies/effects.py measures the intervals.

MOST_LONE_SHARE = 0.05
"""An error may leave out so much of the variance as resting on one unit. That moves 95% to 94.4%."""

# The marks on long-tailed parameters: studies/long_tails.py.

FEWEST_TAIL_UNITS = 40
"""With fewer units, there are not two in the tail, and nothing is marked."""
MOST_SURPRISE_ROWS = 500
"""The more surprising half of the rows, or else so many, give the usual scale of surprise. A convention."""
OUTLIER_SURPRISE = 1.75
"""An outlier's surprise is over this many times that scale times the log of twice those rows."""
MOST_OUTLIERS = 50
"""Only so many of the most surprising rows can be outliers. A convention."""
OUTLIER_VARIANCE_SHARE = 0.1
"""A parameter is marked only if one unit's outliers have more than this share of its variance."""
MOST_TAIL_UNITS = 50
"""Hill's estimate takes the largest min(n / 20, 0.75 sqrt(n), this) pulls. A convention."""
LONG_TAIL_INDEX = 0.56
"""And the parameter is marked only if that estimate is above this."""

# Which method `check` and `gimt` take. These are conventions, which trade time against power.
# studies/misspecification.py measures the level of each method.

WORK_PER_SQUARED_PARAMETER = 1 / 1000
"""The work of a refit is n (1 + this k^2)."""
CHECK_SIMULATION_WORK = 10_000
"""The most work for which `check` simulates at once."""
DOUBTFUL_SIMULATION_WORK = 100_000
"""The most for which it does so if the multipliers, which have less power, leave the verdict in doubt."""
DOUBTFUL_PVALUES = (0.001, 0.5)
"""They do between these p-values. The first is the most that their rejections can add to the level."""
GIMT_SIMULATION_WORK = 200_000
"""The most work for which `gimt` simulates by default."""
WIDE_ROWS_PER_PARAMETER = 25
"""With fewer observations for each parameter, simulation is worth any work."""
MOST_STUDENTISED_PARAMETERS = 12
"""The variance of all of B - A under the model costs n k^4."""
FEWEST_CHI_SQUARE_ROWS = 5000
"""The chi-square laws are tried from this many observations."""
MOST_CHI_SQUARE_ROWS = 400_000
"""And up to this many."""
MOST_CHI_SQUARE_WORK = 10**9
"""And up to this many times the squared number of entries of B - A."""
MOST_EXCESS_VARIANCE = 0.05
"""The share by which a statistic's variance may exceed that of its chi-square law."""
ALL_PAIRS_PARAMETERS = 16
"""With more parameters, only the diagonal and the first row of B - A are tested."""
ALL_PAIRS_CELLS = 20_000_000
"""The same if the observations times the entries of B - A pass this."""

# How `check` shares its level among its components. Any weights keep the level. These were chosen for power,
# on the tuning half of studies/misspecification_means.py and the first twelve of studies/misspecification.py.

INFORMATION_WEIGHT = 4.0
"""Of the measures of B - A together, in equal parts."""
SCORE_TEST_WEIGHTS = {"link": 8.0, "curve": 1.0, "wave": 0.5, "product": 1.0, "dispersion": 0.5, "zeros": 0.5}
"""The link needs half of the level to match RESET, which spends all of its own there."""
WEIGHT_OF_EACH_TAIL = {"link": 0.5, "gaic": 1.0}
"""In a simulation, as a share of the component's. No other measure sees the lower tail of gaic as well."""

# Simulated p-values. These are conventions, and any values keep the level exact.
# studies/misspecification.py measures the power, and studies/selection.py the test on a boundary.

SIMULATIONS = 199
"""How many data sets are simulated by default."""
WIDE_SIMULATIONS = 59
"""How many for a wide model that is more work than CHECK_SIMULATION_WORK."""
FEWEST_SIMULATIONS = 19
"""With fewer, no p-value can be as low as 0.05."""
EARLY_LOOKS = (39, 99)
"""After this many data sets, if it is under half of all, simulation may stop."""
STOPPING_PVALUE = 0.1
"""It stops if the p-value is above this by (1 - this) / sqrt(data sets)."""
MOST_ATTEMPTS_PER_DRAW = 5
"""Where refits fail, how many data sets are tried for each one that was asked for."""
TAIL_SHARE = 0.1
"""This share of the simulated statistics, the largest, are taken to have an exponential tail."""
FEWEST_TAIL_STATISTICS = 8
"""And at least so many."""
MODEL_VARIANCE_DRAWS = 40_000
"""About how many responses are drawn to find the model's variance, where it has no closed form."""
MOST_BOUNDARY_ROWS = 25_000
"""The law of a likelihood ratio has long settled at this size, so larger samples are thinned to it."""

# The multiplier test: studies/misspecification_dependent.py.

FEWEST_MULTIPLIER_UNITS = 10
"""The test is refused with fewer independent units."""
FEWEST_MULTIPLIER_ROWS_PER_PARAMETER = 10
"""And with fewer observations for each parameter."""
TEST_BLOCK_PERIODS_PER_LAG = 3
"""A time series is cut into blocks of at least this many times lags + 1 periods."""
MOST_TEST_BLOCKS = 4096
"""Blocks are longer if there would be more than this many. A convention."""
MULTIPLIER_DRAWS = 20_000
"""About how many responses are drawn for the moments of a row under the model. A convention."""
MULTIPLIER_DRAWS_WORK = 50_000
"""The most work, counted as for `check`, at which they are drawn. They double the time. A convention."""
FEWEST_EFFECTIVE_ROWS_PER_PARAMETER = 3
"""Nor are they drawn if weights leave fewer rows, by Kish's count. The fit then follows its heaviest rows."""
LEVERAGE_FACTOR = 1.5
"""Rows of high leverage also count most in B, so fitting shrinks it by this many times the mean leverage."""
MOST_SHRUNK_UNITS = 200
"""With no more units, or effective rows, the score tests allow for their pulls on the fit. A convention."""
UNSEEN_UNIT_FACTOR = 1.25
"""The size of the added unit, beside the largest one that opposes the departure."""
LEAST_SEEN_VARIANCE = 1 / 3
"""An indicator with less than this share of its variance under the model may have missed the rare events
that carry it, such as two repeats in a sequence. Its own spread is then not trusted (studies/sequence.py)."""
UNSEEN_SCORE_FACTOR = 2.0
"""Its size beside the largest of all, where the scores seem too small: squares have no upper limit."""
DEFICIT_TRACE = 0.5
"""The scores seem too small where tr(L (B - A)) opposes tr(L A), and that is beyond this. A convention."""
MOST_EXPANSION_GAIN = 0.5
"""The most that a favourable skew or kurtosis adds to z, as their expansions fail far in the tail."""
SLOPE_ROWS = 20_000
"""The fewest rows of a large sample from which the slopes in theta are found. A convention."""
SLOPE_ROWS_PER_PARAMETER = 50
"""How many are added for each parameter. A convention."""

# Model comparison: studies/selection.py.

SHI_DRAWS = 2**14
"""From the limit law of Shi's statistic. The least p-value is one over this. A convention."""
SHI_DIMENSIONS = 48
"""The largest weights get a normal draw each. The rest share the last one. A convention."""
SHI_SIGMAS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5)
"""How far apart the best fits may be. The test is calibrated for the worst of these. A convention."""
SHI_CRITICAL_MARGIN = 0.1
"""How far the critical value may be above the normal one. A convention."""
SHI_SKEW_FACTOR = 2.0
"""A sample that misses the tail also understates the skewness, so that is multiplied by this."""
FEWEST_SKEW_DF = 4
"""A sample that shows more skewness has caught the tail, which has then swollen its variance already."""
SHI_INFLATION_POWER = 1.5
"""One step understates what the jackknife of clusters adds to the variance, so its factor gets this power."""
MOST_WEIGHT_DF = 100_000
"""Past these degrees of freedom, the noise in a nested test's weights is ignored. A convention."""
MOST_LONE_PARAMETERS = 2
"""Each parameter that rests on one cluster overfits it unpenalised. So few cannot make a test reject."""

# The advice after a rejection. These are conventions, whose results studies/repair.py measures.

LEAST_GAIN = 2.0
"""A change must lower BIC by this much, which is where Kass and Raftery's "positive" evidence begins."""
REFITTED_TERMS = 5
"""How many of the screened terms are refitted."""
QUICK_CHECK_ROWS, PLAIN_REJECTION = 1000, 0.001
"""From so many rows, a step of `repair` is first checked by multipliers, which settle it at this level."""
MOST_BLAMED_ROWS, MOST_BLAMED_SHARE = 5, 0.02
"""At most so many rows are "a few", and past the first, at most this share of all."""
BLAMED_SIZE = 0.25
"""A row stands out if it adds this much to the noise in B, relative to all the ordinary rows together."""
BLAMED_PVALUE_RISE = 10
"""Without the rows the p-value must be this many times as large, and not just over the line."""
PLAIN_DEPARTURE = 5
"""If the squared size of B - A is still this many times its noise, the rows were not to blame."""
SLIGHT_ERROR_CHANGE = 0.1
"""Robust errors that are all within this share of the classical ones have hardly moved."""
