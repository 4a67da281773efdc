"""`residuals`: where each response lies in its own fitted distribution, on the normal scale."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import ndtri

from misspec.core.arrays import Array, Seed
from misspec.core.blocks import Block, join
from misspec.core.capabilities import HasSeries, HasVariables, Response
from misspec.core.model import Model
from misspec.core.resampling import seed_sequence
from misspec.core.sample import Sample
from misspec.core.stream import STRETCH, rank
from misspec.errors import DataError, InferenceError, SpecificationError
from misspec.inference.effects.population import Population
from misspec.inference.fit import Fit
from misspec.inference.influence.labels import row_labels
from misspec.inference.residuals import patterns
from misspec.inference.residuals.distributions import (
    Distribution,
    Tails,
    distribution_of,
    is_declared,
    prediction_of,
    response_of,
)
from misspec.io.table import Column
from misspec.models.regression.means import HasMean
from misspec.models.regression.variables import Variables
from misspec.result import Plottable
lazy from misspec.inference.absorbed.means import as_regression
lazy from misspec.inference.absorbed.requirements import in_memory
lazy from misspec.inference.hierarchical.by_row import given_drawn_effects

MOST_SHOWN = 10_000
"""With more observations, the pictures are of about this many."""
MOST_CURVES = 7
"""A response of more levels has no calibration curves."""


@dataclass(frozen=True, eq=False, repr=False)
class Residuals(Plottable):
    """Randomised quantile residuals, which are standard normal if the model is right.

    All but `values` describe the observations that are `shown`, and allow for their weights.
    """

    fit: Fit
    seed: int
    """Of the randomisation."""
    shown: pd.DataFrame
    """The "residual", "prediction" and "weight" of each observation in the plot, or copy of a row."""
    variables: Mapping[str, Column]
    """The model's variables in those observations."""
    prediction_name: str
    response: str
    frequencies: pd.DataFrame | None
    """For counts, the "observed" and "expected" frequency of each."""
    calibration: pd.DataFrame | None
    """For an event or each level, its "predicted" and "observed" share in groups of like predictions."""
    notes: tuple[str, ...]

    view = "residuals"
    exported = ("method", "worst", "patterns", "notes")

    @property
    def method(self) -> str:
        return "distribution function" if is_declared(self.fit.estimate.model) else "simulation"

    @functools.cached_property
    def values(self) -> pd.Series:
        """A residual for each row, by its label. The first use takes a pass over the data."""
        estimate = self.fit.estimate
        if self.fit.nobs <= MOST_SHOWN and not estimate.sample.has_counts:
            return self.shown["residual"]
        model, theta, seed = estimate.model, estimate.theta, self.seed

        def of_stretches(block: Block) -> list[tuple[Array, Array]]:
            found = []
            for rows in _with_response(model, block).sorted_by_row().stretches(STRETCH):
                rng = np.random.default_rng([seed, rows.rows[0]])
                found.append(
                    (rows.rows, normal_scores(distribution_of(model, theta, rows, rng).tails(), rng))
                )
            return found

        whole = replace(estimate.sample, stream=estimate.sample.stream.in_stretches())
        rows, values = np.hstack(whole.total(of_stretches, whole.n_rows))
        order = np.argsort(rows)
        return pd.Series(values[order], row_labels(estimate, rows[order].astype(int)), name="residual")

    @functools.cached_property
    def patterns(self) -> pd.DataFrame:
        """Each variable's pattern in "location" and in "spread", as a z score. The strongest is first."""
        residuals, weights = self.shown["residual"].to_numpy(), self.shown["weight"].to_numpy()
        found = [patterns.strengths(values, residuals, weights) for values in self.variables.values()]
        names = pd.Index(list(self.variables), name="variable")
        table = pd.DataFrame(found, names, ["location", "spread"], dtype=float).dropna(how="all")
        return table.iloc[np.argsort(-table.max(axis=1).to_numpy(), kind="stable")]

    @property
    def worst(self) -> str | None:
        """The variable with the strongest pattern, however weak."""
        return next(iter(self.patterns.index), None)


def residuals(fit: Fit, *, rng: Seed = 0) -> Residuals:
    """Randomised quantile residuals, which are standard normal whatever the family if the model is right.

    Each is the normal quantile of the response's place in its own fitted distribution. A discrete or censored
    response covers a range of places, and one is drawn at random.

    Parameters
    ----------
    fit
        One fit: of a family with a `cdf`, or of any model with a simulator and a response.
    rng
        The seed or generator.

    Returns
    -------
    Residuals
        With the `values` by row, each variable's `patterns`, the `worst` variable, and `plot()`.

    Notes
    -----
    Built-in families are exact out to ±37.5, and allow for `entry`. A `Family` without `sf` stops at about
    8.3. With only a simulator, the response is ranked among 400 draws, so a size beyond ±2.8 is random. A
    quasi-likelihood, or several responses in one observation, is refused. The order of a multinomial's levels
    is arbitrary, so rely on its calibration curves.

    The QQ plot's band holds all the points in about 95% of samples or more, and is for the effective size if
    there are sampling weights. An event's calibration band is 95% at each point. `patterns` come from
    analyses of variance over a variable's levels or eight groups of its values. They rank the variables, and
    are not tests. Of more than 10,000 observations, the plot and summary take about 10,000.

    References
    ----------
    Dunn, P. K. and Smyth, G. K. (1996). Randomized quantile residuals. Journal of Computational and Graphical
    Statistics, 5, 236-244.

    Examples
    --------
    >>> import misspec as ms
    >>> fit = ms.fit("y ~ 1", {"y": [1, 3, 1, 3]}, "gaussian")
    >>> ms.residuals(fit).values.round(2).to_dict()
    {1: -1.0, 2: 1.0, 3: -1.0, 4: 1.0}
    """
    if not isinstance(fit, Fit):
        raise SpecificationError(
            f"residuals takes one fit, not a {type(fit).__name__}. Of a stack, pass one of its fits."
        )
    seed = int(seed_sequence(rng).generate_state(1)[0])
    generator, remarks = np.random.default_rng(seed), tuple[str, ...]()
    if group := fit.sampling.group:
        fit = given_drawn_effects(fit, generator)
        remarks = (f"They are given one draw of the effects of each {group}, from their posterior.",)
    if fit.estimate.absorbing:
        share = fit.estimate.n_absorbed / fit.nobs
        fit = replace(fit, estimate=as_regression(in_memory(fit).estimate))
        remarks = (
            f"They take the absorbed effects as known. Fitting those takes about {share:.0%} of their "
            "variance, and shortens their tails, even if the model is right. check allows for that.",
        )
    model, theta = fit.estimate.model, fit.estimate.theta
    if isinstance(model, HasSeries):
        remarks = (
            "Each places its row among whole simulated series, and not given the rows before it. So even if "
            "the model is right they are correlated, and their patterns look stronger than they are.",
        )
    response_of(model, fit.estimate.sample.thinned(1).table)
    block, variables, notes = _with_variables(fit)
    response, distribution = response_of(model, block), distribution_of(model, theta, block, generator)
    scores = normal_scores(distribution.tails(), generator)
    name, prediction = prediction_of(model, theta, block, generator)
    weights = block.row_weights / block.row_weights.mean()
    if len(block) < fit.nobs:
        notes += (f"The plot and summary are of {len(block):,} of the {fit.nobs:,} observations.",)
    columns = {"residual": scores, "prediction": prediction, "weight": weights}
    shown = pd.DataFrame(columns, row_labels(fit.estimate, block.rows))
    levels = model.family.levels if isinstance(model, HasMean) else ()
    tables = _observed_and_expected(distribution, response, levels, weights)
    return Residuals(fit, seed, shown, variables, name, response.name, *tables, (*remarks, *notes))


def normal_scores(tails: Tails, rng: np.random.Generator) -> Array:
    """From the smaller tail, which has the digits. One that underflows gives about 37.5."""
    place = rng.random(len(tails.at))
    lower, upper = tails.below + place * tails.at, tails.above + (1 - place) * tails.at
    return np.where(lower < upper, 1, -1) * ndtri(np.maximum(np.minimum(lower, upper), np.finfo(float).tiny))


def _observations(sample: Sample) -> Block:
    """All of them, or a share that is spread evenly. Each copy of a row has the same chance."""
    share = min(MOST_SHOWN / sample.nobs, 1.0)

    def chosen(block: Block) -> list[Block]:
        expected = share * (np.ones(len(block)) if block.counts is None else block.counts)
        copies = expected.astype(int) + (rank(block.rows) < expected % 1)
        return [replace(block.take(np.repeat(np.arange(len(block)), copies)), counts=None)]

    return join(sample.total(chosen, STRETCH)).sorted_by_row()


def _with_response(model: Model, block: Block) -> Block:
    """A row that was kept with its response missing has no residual."""
    is_missing = np.isnan(response_of(model, block).values)
    return block.take(np.flatnonzero(~is_missing)) if is_missing.any() else block


def _with_variables(fit: Fit) -> tuple[Block, dict[str, Column], tuple[str, ...]]:
    """The observations to show, the user's variables in them, and a note if those cannot be had."""
    model, sample = fit.estimate.model, fit.estimate.sample
    if not isinstance(model, HasMean):
        block = _with_response(model, _observations(sample))
        return block, model.variables(block) if isinstance(model, HasVariables) else {}, ()
    try:
        population = Population.fitted(fit, Variables(model), {})
        block = _observations(population.sample)
        return block, dict(population.read(block)[0]), ()
    except (DataError, InferenceError) as error:
        return _observations(sample), {}, (f"The variables could not be read again. {error}",)


def _observed_and_expected(
    distribution: Distribution, response: Response, levels: tuple[str, ...], weights: Array
) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
    """The frequencies of counts, or the calibration of levels, where either suits."""
    y = response.values
    if not response.discrete or response.censoring is not None or (y % 1).any() or len(levels) > MOST_CURVES:
        return None, None
    if levels:
        curves = {level: (distribution.mass(code), y == code) for code, level in enumerate(levels)}
    elif np.isin(y, (0, 1)).all() and np.allclose(distribution.mass(0) + distribution.mass(1), 1):
        curves = {"event": (distribution.mass(1), y)}
    else:
        return patterns.frequencies(distribution, y, weights), None
    tables = {level: patterns.calibration(*curve, weights) for level, curve in curves.items()}
    return None, pd.concat(tables, names=["level"])
