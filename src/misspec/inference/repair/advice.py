"""What `check` says after a rejection: the changes that help, and any few rows that are to blame."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.terms import weighted
from misspec.errors import MisspecError
from misspec.estimation.estimate import Estimate, estimate
from misspec.inference import calibration
from misspec.inference.covariance.estimators import covariance
from misspec.inference.fit import Fit
from misspec.inference.influence.labels import row_labels
from misspec.inference.repair.suggestions import Search, Suggestion, suggest
lazy from misspec.inference.hierarchical.drawn_effects import normality_remarks


class Blame(NamedTuple):
    rows: pd.Index
    pvalue: float
    """That of the check without them."""
    kind: str
    """What one of them is: "row" or "group", for example."""


@dataclass(frozen=True, eq=False)
class Advice:
    """It takes several refits, so each part is found when it is first wanted."""

    fit: Fit
    check: Callable[[Fit], Any]
    """The check that rejected the fit."""
    pvalue: float

    @functools.cached_property
    def _search(self) -> Search | str:
        try:
            return suggest(self.fit)
        except (MisspecError, OSError) as error:
            return str(error)

    @property
    def suggestions(self) -> list[Suggestion]:
        return [] if isinstance(self._search, str) else self._search.suggestions

    @property
    def remark(self) -> str | None:
        """Why there are no suggestions, or what their gains rest on."""
        of_effects = list(normality_remarks(self.fit)) if self.fit.sampling.group else []
        if isinstance(search := self._search, str):
            return " ".join([*of_effects, search])
        remarks = (
            []
            if search.suggestions
            else ["No family, curve, product or dispersion that was tried fits better."]
        )
        if search.is_quasi:
            remarks.append(
                "A quasi-likelihood is usually rejected for its variance, even if its mean is right. That "
                "alone does not bias its estimates."
            )
        if search.n_rows < self.fit.sample.n_rows:
            remarks.append(f"Changes were tried on a sample of {search.n_rows:,} rows.")
        return " ".join([*remarks, *of_effects]) or None

    @functools.cached_property
    def blame(self) -> Blame | None:
        """The fewest outstanding rows without which the model is not rejected."""
        with contextlib.suppress(MisspecError, OSError), np.errstate(all="ignore"):
            rows = _outstanding_rows(self.fit.estimate)
            if len(rows) and (of_all := self._blame(rows)):
                fewer = (self._blame(rows[:count]) for count in range(1, len(rows)))
                return next(filter(None, fewer), of_all)
        return None

    def _blame(self, rows: Array) -> Blame | None:
        rest = _without(self.fit, rows)
        if _is_plainly_wrong(rest.estimate) or (again := self.check(rest)).rejected:
            return None
        if (again.pvalue or 0) < calibration.BLAMED_PVALUE_RISE * self.pvalue:
            return None
        kind = self.fit.estimate.model.observations.split()[0].removesuffix("s")
        return Blame(row_labels(self.fit.estimate, np.sort(rows)), again.pvalue, kind)


def _whitened_scores(found: Estimate, block: Block) -> tuple[Array, Array]:
    """Each row's score g where A is the identity, and the squared size of its g g'."""
    scores = found.inverse_root.T @ found.model.evaluate(found.theta[None], block, 1).scores[0]
    return scores, weighted(np.sum(scores**2, axis=0) ** 2, block.multiplier)


def _outstanding_rows(found: Estimate) -> Array:
    """The positions of the few rows that rival all the others in the noise of B, the largest first."""
    sample = found.sample
    most = min(calibration.MOST_BLAMED_ROWS, 1 + int(sample.n_rows * calibration.MOST_BLAMED_SHARE))

    def of_block(block: Block) -> tuple[float, list[tuple[float, int]]]:
        _, sizes = _whitened_scores(found, block)
        return float(sizes.sum()), [(float(sizes[i]), int(block.rows[i])) for i in np.argsort(-sizes)[:most]]

    total, candidates = sample.total(of_block, found.model.hints.block_rows)
    largest = sorted(candidates, reverse=True)[:most]
    rest = total - sum(size for size, _ in largest)
    return np.array([row for size, row in largest if size > calibration.BLAMED_SIZE * rest])


def _is_plainly_wrong(found: Estimate) -> bool:
    """Whether B is so far from A, for its noise, that a whole check would be wasted."""

    def of_block(block: Block) -> tuple[Array, float]:
        scores, sizes = _whitened_scores(found, block)
        return weighted(scores, block.multiplier) @ scores.T, float(sizes.sum())

    outer, noise = found.sample.total(of_block, found.model.hints.block_rows)
    departure = np.sum((outer - np.eye(len(outer))) ** 2)
    return found.sample.sampling.is_simple and bool(departure > calibration.PLAIN_DEPARTURE * noise)


def _without(fit: Fit, rows: Array) -> Fit:
    """With the cheapest covariance that keeps any order in time, which is all that the verdict needs."""
    sample = fit.estimate.sample.subset(lambda block: block.take(np.flatnonzero(~np.isin(block.rows, rows))))
    rest = estimate(fit.estimate.specified, sample)
    cheapest = replace(covariance(rest, "hessian"), timeline=fit.covariance.timeline)
    return replace(fit, estimate=rest, covariance=cheapest)
