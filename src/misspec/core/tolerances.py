"""The numerical tolerances: where rounding ends and a real difference begins.

Constants that are set by simulation are in `inference.calibration`.
"""

# Arithmetic.

LEAST_DIVISOR = 1e-300
"""Stands in for zero under a division or a log."""
RECOMPUTED_ROUNDING = 1e-12
"""The relative gap between two computations of the same number."""
ACCUMULATED_ROUNDING = 1e-9
"""The same, after sums over rows or a solved system."""
RECOVERED_ROUNDING = 1e-8
"""The error in a value that is recovered from its transform, as a count is from a share."""
RANK_TOLERANCE = 1e-10
"""An eigenvalue or singular value below this share of the largest adds nothing to the rank."""
NULL_EIGENVALUE = 1e-14
"""A pseudo-inverse leaves out smaller eigenvalues, of a matrix scaled to unit diagonal."""

# The search. A decrement is g' H^-1 g, in the log-likelihood's own unit.

FINAL_DECREMENT = 1e-21
"""The decrement per row at which to stop. The last Hessian is then right to about 1e-11."""
NOISE_DECREMENT = 1e-24
"""A last step with a smaller one is noise, and is left out so that an exact start stays exact."""
NEGLIGIBLE_DECREMENT = 1e-9
"""A decrement below this is no gain worth having."""
TRUSTED_DECREMENT = 1e-5
"""Below this decrement the quadratic model is more exact than a difference of log-likelihoods."""
SETTLED_LOG_DETERMINANT = 1e-3
"""A step that changes the Hessian's log-determinant by less has left even its weakest direction in place."""
VANISHED_LOGLIK = 1e-4
"""Rows' log-likelihoods this small beside the search's unit need a smaller unit."""
FINEST_LOGLIK_UNIT = 1e-12
"""The finest unit beside the typical one. Any finer, and its negligible changes are lost in rounding."""
LEAST_LOGLIK_UNIT = 1e-200
"""Keeps the unit above zero where every log-likelihood is zero."""
KINK_DISTANCE = 1e-3
"""In standard errors: a slope that halves within this distance has jumped."""
KINK_PROBE = 0.1
"""In standard errors: how far to either side of a kink its jump is measured."""
NEGLIGIBLE_KINK, MOST_KINK = 0.01, 2.0
"""Jumps of the slope, per standard error: the least that is worth a note, and the most that leaves errors."""
PILOT_DECREMENT = 1e-7
"""The decrement per row at which to stop on a subsample, or from one of several starts."""
QUASI_NEWTON_SLOPE = 1e-4
"""The slope per row, in units of the rows' scores, at which Newton's method takes over from BFGS."""
BFGS_START_DECREMENT = 1e-3
"""The decrement per row from which gradients alone close in."""
SHORTEST_STEP = 1e-40
"""A search that has cut Newton's step to this share is stuck."""
LOGLIK_SUM_ROUNDING = 1e-13
"""A step may fall short of its gain by this share of the summed sizes of the log-likelihoods."""
USER_LOGLIK_ERROR = 1e-3
"""The same, where the derivatives at the step's end are as foreseen."""
SAFE_PIVOT = 1e-7
"""The least pivot, of a Hessian scaled to unit diagonal, that needs no eigenvalues."""
SADDLE_EIGENVALUE = 1e-6
"""An eigenvalue of that Hessian this far below zero marks a saddle."""
REFIT_PRECISION = 1e-5
"""How close to its maximum each refit gets, in standard errors."""
REFIT_ZERO = 10 * REFIT_PRECISION
"""In standard errors: a refitted spread of random effects that is smaller has reached zero."""
LEAST_REFIT_CURVATURE = 1e-7
"""The least eigenvalue of a refit's Hessian beside the full fit's. Below it, a maximum is in doubt."""
LEFT_OUT_WEIGHT = 1e-7
"""The weight that a unit keeps when the jackknife refits without it."""
LEFT_OUT_CURVATURE = 1e-5
"""Curvature below this share of the full fit's comes from that weight alone."""
UNDRAWN_WEIGHT = 1e-5
"""The weight that a cluster keeps in a resample that lacks it, if some parameter rests on it alone."""
SAME_MAXIMUM = 1e-2
"""Two maxima within this many standard errors are one."""
SAME_LOGLIK = 1e-6
"""Two log-likelihoods within this many units are level."""

# Existence and identification.

FLAT_EIGENVALUE = 1e-13
"""The least eigenvalue of a matrix, scaled to unit diagonal, that is more than rounding."""
WEAK_EIGENVALUE = 1e-10
"""Where a search has found no maximum, the directions with a smaller one are suspects."""
DRIFT_ROUNDING = 1e-14
"""The rounding of log-likelihoods along a drift, as a share of their summed sizes."""
ONWARD_LOSS = 1e-4
"""How many units a drift may lose by going on, and what share of its gain a row may."""
LEAST_ROW_GAIN = 1e-5
"""A row that has gained fewer of the finest units is not helped by a drift."""
PERFECT_ROW = 1e-3
"""A row whose log-likelihood is more units below zero is not predicted perfectly."""
LEAST_INVOLVEMENT = 1e-3
"""A cell that moves by less than this share of the most is not to blame for a flat direction."""
LEAST_TERM_WEIGHT = 1e-4
"""Nor is a sequence model's term with a smaller weight in it."""
VANISHING_SCORE = 1e-9
"""Scores this small in some direction, beside the curvature there, call for a closer look."""
CURVATURE_STEP = 0.01
"""How many standard errors to move for that look."""
EXACT_FIT = 1e-13
"""Errors of single rows that are this small beside a parameter come from rounding."""
NO_STEP_VARIANCE = 1e-13
"""A variance per step below this is rounding error, as no weight exceeds 1."""

# Designs.

VALUE_ROUNDING = 1e-15
"""The relative error that a few steps of arithmetic leave in a value."""
COUNT_ROUNDING, COUNT_ROUNDING_LIMITS = 2e-7, (1e-9, 1e-3)
"""A count may be off by this share of itself, as in single precision, but within these limits."""
EXACT_SLOPE = 1e-14
"""A difference of the mean with a smaller relative error cannot be bettered."""
USABLE_SLOPE = 1e-6
"""One with a larger error is used only if no step does better."""
SAME_LEVEL = 2e-15
"""A number this close, in proportion, to a decimal of 12 digits is that level, as 0.1 * 3 is 0.3."""
LEAST_JUMP = 1e-9
"""Limits from the two sides that differ by this share of their size are not the same but for rounding."""
EXHAUSTED_POLYNOMIAL = 1e-20
"""An orthogonal polynomial whose squares shrink by this factor, in units of the variance, is rounding."""
WELL_CONDITIONED = 1e-5
"""The least eigenvalue, of cross-products scaled to a unit diagonal, that needs no rotation."""
NEARLY_COLLINEAR = 1e-3
"""Directions with an eigenvalue below this are measured again, since cross-products lose half the digits."""
COLLINEAR = 1e-11
"""Columns are collinear when a combination of them is this small beside their size."""
LEAST_NULL_WEIGHT = 1e-6
"""A column whose weight in the null space is below this takes no part in it."""
ZERO_RELATION_WEIGHT = 1e-10
"""A weight below this, in a relation between columns of one size, is zero."""
BROKEN_RELATION = 1e-7
"""A row breaks a relation if it misses by this share of the sizes in it."""
LIMIT_ROUNDING = 1e-12
"""A value within this share of the limit was meant to be at it."""

# Absorbed effects.

ABSORBED_PIVOT = 1e-11
"""A dummy is redundant if the others leave less than this share of its sum of squares."""
ABSORBED_COLUMN = 1e-16
"""The effects span a column of the design if they leave less than this share of its sum of squares."""
ABSORBED_RESIDUAL = 1e-11
"""Conjugate gradients stop at a residual this small beside the column that is regressed."""
ABSORBED_ROUGH_RESIDUAL = 1e-4
"""Or, for a Newton step that is not the last, once the residual has fallen by this factor."""
ABSORBED_DECREMENT = 1e-19
"""The decrement per row at which the search for effects and slopes stops."""
IDENTIFIED_EFFECT = 1e-4
"""A sum of effects is identified if arbitrary ones of size 1 are found again from the rows to within this."""
FEWEST_ROWS_PER_EFFECT = 3.5
"""With fewer, a correction of order one over their number means nothing. From studies/panels.py."""
MOST_BIAS_LEFT = 1.0
"""The correction in standard errors, over the rows per effect. Up to half this is left, in that study."""
SEPARATING_STEP = 1e-6
"""A step shows separation if it moves all other rows by less than this share of the furthest."""

# Covariances and hypotheses.

CANCELLED_SUM = 1e-9
"""A sum this small beside its terms has fewer than seven digits left."""
PROPORTIONAL_DERIVATIVES = 1e-5
"""The relative error within which derivatives, which may be numerical, count as proportional."""
NO_VARIATION = 1e-14
"""A variance below this share of the classical one, in the log-likelihood's units, is rounding."""
FULL_LEVERAGE = 1e-8
"""Within this of leverage 1, the unit is all that informs a direction."""
SETTLED_SWEEP = 1e-24
"""A leave-out step has settled once a sweep adds this share of its squared length."""
SINGULAR_COVARIANCE = 1e-12
"""A covariance with an eigenvalue below this share of the largest is singular."""
ZERO_STATISTIC = 1e-12
"""A standardised sum of squares below this is zero."""
SAME_ENCODING = 1e-4
"""Rows that are read again have changed if a column of their design moves by more than this share."""
CURVE_AGREEMENT = 1e-7
"""Values that differ by this share of a move are the same, up to the error of a numerical gradient."""
CURVE_ROUNDING = 1e-13
"""Values that differ by this share of themselves are the same, up to rounding."""

# Misspecification tests.

INDICATOR_RIDGE = 1e-12
"""A ridge that leaves redundant entries of D, which are zero, with no say and no degree of freedom."""
NEGLIGIBLE_SPREAD = 1e-5
"""An indicator whose spread over simulations is below this is zero whatever the data."""
SATURATED = 1e-7
"""If no entry of B - A is larger, where A = I, they are equal whatever the data."""
NEGLIGIBLE_COMPONENT = 1e-8
"""A singular value or a departure below this share of its scale is rounding."""
ZERO_AT_NULL = 1e-6
"""How far from zero s(A, A) may be, beside the size of its derivatives."""
LINEARITY_STEP = 1e-5
"""The share of the way from A to B over which s must be linear."""
TIED_STATISTICS = 1e-7
"""Statistics that differ by less than this share are equal."""

# Comparisons.

RATIO_PRECISION = 1e-3
"""Each refit's log-likelihood is found to within this share of the observed ratio."""
CHANCE_GAIN = 2.0
"""For each parameter, and five more: a gain in log-likelihood that chance all but never reaches."""
CLEAR_LEAD_PRECISION = 0.1
"""Where the observed gain is beyond that, refits need only be within this share of its lead."""
IN_SPAN = 1e-11
"""The share of a column's sum of squares that may lie outside a span by rounding."""
IMITATED_LOGLIK = 1e-5
"""One model imitates another if their log-likelihoods differ by less than this share of their spread."""
LOST_SCORE = 0.01
"""Where it does, a direction is unidentified if its scores have shrunk to this share of their usual size."""
TOTAL_TOLERANCE = {True: 1e-3, False: 0.02}
"""How far from 1 a sum of masses, and a quadrature of a density, may be."""
LOGLIK_ROUNDING = 1e-7
"""Log-likelihoods of one observation that differ by less than this are the same."""

# Users' functions and converted fits.

SAME_OUTPUT = 1e-10
"""The relative difference in a probe's outputs that another machine's rounding may explain."""
NOTICEABLE_GAIN = 1e-3
"""A gain in log-likelihood that moves the estimates by about 0.05 standard errors."""
CONVERSION_AGREEMENT = 1e-6
"""The relative gap that is allowed between a converted fit's log-likelihood and its source's."""
DIFFERENCE_STEP = 1e-3
"""The step in theta for scores and Hessians. The basis makes it suit every direction."""
THIRD_DIFFERENCE_STEP = 1e-2
"""The step for differences of Hessians, which have more rounding error."""
KINKED_DIFFERENCE = 1e-2
"""Where a row's second differences at two lengths of step are further apart, the steps straddle a kink."""
MOST_DIFFERENCE_STRETCH = 1e3
"""The most that a step is lengthened in a direction along which parameters trade off."""
FLAT_NUMERICAL_EIGENVALUE = 1e-14
"""The least eigenvalue of the scores' correlations that is more than the error of their differences."""

# Random effects

NEGLIGIBLE_NODE = 1e-12
"""A node of quadrature with less weight than this is left out, since a user's function may fail there."""
MODE_DECREMENT = 1e-3
"""Where the search for a group's mode takes its last step. The mode only centres the nodes."""
QUADRATURE_ERROR = 3e-5
"""How far more nodes may still move the groups' log-likelihoods, with the sizes of all the moves added up."""
QUADRATURE_ERROR_PER_GROUP = 6e-8
"""The same for each group, where that allows more."""
WORST_QUADRATURE_ERROR = 1e-2
"""What is put up with once there can be no more nodes."""
AVERAGED_MEAN_ERROR = 1e-8
"""The relative error that is allowed in an expected response that is averaged over random effects."""
ROUGH_DECREMENT = 5.0
"""Where the search on a subsample, or with few nodes, takes its last step."""
SAME_HILL_DECREMENT = 1.0
"""Two such searches whose coefficients end within so many squared errors have found one maximum."""
SAME_NODES_DECREMENT = 0.01
"""Nodes that were chosen within so many squared errors of the maximum need no second check."""
LAST_STEP_DECREMENT = 1e-7
"""Where the whole search takes its last step. That step leaves about the square."""
HASTY_DECREMENT = 1e-3
"""The most at which it does in a large sample, where a step leaves the square over the number of groups."""
CONFIRMED_DECREMENT = 1e-8
"""If it has left more, as in a drift, the search is done again without haste."""
NEGLIGIBLE_VARIANCE_GAIN = 1e-7
"""An entry of the effects' triangular factor is zero if twice its gain in log-likelihood is less."""
FURTHEST_ORIGIN = 1e5
"""In standard deviations of a random slope's variable. Beyond, the correlation at its zero has few digits."""
DEPENDENT_EFFECT = 1e-7
"""An effect is a combination of others if less than this share of its standard deviation is its own."""
