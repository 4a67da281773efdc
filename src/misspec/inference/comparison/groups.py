"""Two models, each fitted to every subject: is one closer to the truth for the subjects on average?

Each subject's log-likelihood ratio, less what overfitting adds to it, is one observation of a t test.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from misspec.core.arrays import Array
from misspec.errors import InferenceError, listing, spelt
from misspec.inference.comparison.moments import Moments
from misspec.inference.comparison.nested import robust_covariance
from misspec.inference.comparison.nesting import find_nesting
from misspec.inference.comparison.pair import Pair
from misspec.inference.comparison.results import Comparison, RatioTest
from misspec.inference.covariance.degrees_of_freedom import shi_df
from misspec.inference.laws import two_sided_pvalue
from misspec.inference.stack import Stack
from misspec.io.table import Notes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupTest(RatioTest):
    variance_df: float
    """One less than the number of subjects, or fewer if a long tail opposes the lead."""
    error: float
    """The standard error of the subjects' total."""

    exported = (*RatioTest.exported, "variance_df")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupComparison(Comparison):
    """A comparison of two stacks, whose groups are the units. `pair` is that of the first group."""

    stacks: tuple[Stack, Stack]
    by_group: pd.DataFrame
    """For each unit: `lr`, the `overfitting` in it, and their difference `lead`. The test also uses the
    `doubt` about that overfitting, and the variance that `chance` alone gives the lead."""

    exported = (*Comparison.exported, "n_favouring", "by_group")

    @property
    def fits(self) -> tuple[Stack, Stack]:  # type: ignore[override]
        return self.stacks

    @property
    def n_clusters(self) -> int:
        return len(self.by_group)

    @property
    def unit(self) -> str:
        """The column whose values are the units."""
        return str(self.by_group.index.name)

    @property
    def n_favouring(self) -> tuple[int, int]:
        """How many units favour the first model, and how many the second."""
        lead = self.contributions
        return int((lead > 0).sum()), int((lead < 0).sum())

    @property
    def null(self) -> str:
        if self.larger is None:
            return f"the two models are equally close to the truth, on average over {self.unit}"
        return f"the larger model's further parameters bring it no closer to the truth for any {self.unit}"

    @functools.cached_property
    def contributions(self) -> pd.Series:
        """Each unit's log-likelihood ratio, less its overfitting."""
        return self.by_group["lead"]


def on_common_groups(stacks: Sequence[Stack], names: Sequence[str]) -> tuple[list[Stack], Notes]:
    """The stacks without the groups that any of them skipped, in one order."""
    if any(stack.sharing for stack in stacks):
        raise InferenceError(
            "The groups share clusters or periods, so they are not independent units to compare by. Fit with "
            f"the subject as the first column of {spelt('by')}, or compare each group's own fits."
        )
    every = dict.fromkeys(group for stack in stacks for group in stack.fits)
    for name, stack in zip(names, stacks, strict=True):
        if absent := [group for group in every if group not in stack.fits and group not in stack.failed]:
            raise InferenceError(
                f'"{name}" was not fitted to the groups {listing(absent)}. Fit all the models to the same '
                f"data, with the same {spelt('by')}."
            )
    skipped = dict.fromkeys(group for stack in stacks for group in stack.failed)
    common = [group for group in every if group not in skipped]
    note = (
        f"Left out {len(skipped):,} of {len(common) + len(skipped):,} groups, in which some model has no "
        f"fit: {listing(skipped)}. The verdict is for groups like the others."
    )
    if len(common) < 2:
        raise InferenceError(f"Too few groups are left to compare. {note}")
    return [stack.of_groups(common) for stack in stacks], (note,) if skipped else ()


def group_numbers(pair: Pair, moments: Moments, is_same: bool) -> dict[str, float]:
    """What one group adds to `by_group`.

    A maximum overfits by half of tr(nA V). In a small sample that is too little with the sandwich's V, and
    too much with its geometric mean with the jackknife's. So it is halfway, give or take `doubt`.
    """
    if is_same and len(pair.rivals[0].theta) == len(pair.rivals[1].theta):
        return dict.fromkeys(("lr", "overfitting", "lead", "doubt", "chance"), 0.0)
    jackknifed = [np.sum(fit.estimate.hessian * robust_covariance(fit).matrix) for fit in pair.fits]
    positive: Array = np.maximum(jackknifed, 0)
    geometric: Array = (moments.penalties * positive) ** 0.5
    traces = np.array([moments.penalties, geometric])
    low, high = (traces[:, 0] - traces[:, 1]) / 2
    return {
        "lr": moments.lr,
        "overfitting": (low + high) / 2,
        "lead": moments.lr - (low + high) / 2,
        "doubt": (high - low) / 2,
        "chance": float(moments.weights @ moments.weights) / 2,
    }


def by_unit(groups: pd.DataFrame) -> pd.DataFrame:
    """With several columns in `by`, the groups of one value of the first make up a unit."""
    units = groups.groupby(level=0, sort=False).sum()
    if len(units) < 2:
        raise InferenceError(
            f"All groups have the same {units.index.name}. Put the subject first in {spelt('by')}."
        )
    return units


def group_notes(pairs: Sequence[Pair]) -> Notes:
    notes = [note for pair in pairs for note in pair.notes]
    shared = [note for note, count in Counter(notes).items() if count == len(pairs)]
    if n_refitted := sum(
        any("refitted" in note and note not in shared for note in pair.notes) for pair in pairs
    ):
        shared.append(f"In {n_refitted:,} groups the models were refitted on the observations they share.")
    if n_held := sum(any(fit.boundary for fit in pair.fits) for pair in pairs):
        shared.append(f"In {n_held:,} groups a parameter is on its boundary, where it counts as fixed.")
    return tuple(shared)


def larger_model(pairs: Sequence[Pair], nested: bool | str | None) -> int | None:
    """The one that contains the other, if either does. A group with no parameter on a bound shows it best."""
    pair = min(pairs, key=lambda each: sum(len(fit.boundary) for fit in each.fits))
    nesting = find_nesting(pair, nested)
    if nesting is not None and nesting.is_unidentified:
        raise InferenceError(
            "The larger model is not identified where it equals the smaller, as with mixtures of K and K + 1 "
            "classes, so what it gains by chance cannot be estimated. Compare each group's own fits, which "
            "simulates that."
        )
    return None if nesting is None else nesting.larger


def group_test(leads: Array, doubts: Array, chance: Array, larger: int | None) -> GroupTest:
    """The t test of the units' leads, which is one-sided for nested models.

    Where the best fits nearly coincide, a lead is a skewed chi-square, and a sample that misses its tail has
    a small variance too. So the variance is at least what `chance` alone would give. The total counts
    only as far as it exceeds the doubt about overfitting, which more units do not average away.
    """
    count, deviations = len(leads), leads - leads.mean()
    squares = float(deviations @ deviations)
    error = math.sqrt(max(squares * count / (count - 1), chance.sum()))
    total = float(leads.sum())
    t = math.copysign(max(abs(total) - abs(doubts.sum()), 0.0), total) / error
    if larger is not None:
        t, df = t * (1 - 2 * larger), count - 1.0
        pvalue = float(special.stdtr(df, -t))
        return GroupTest("One-sided t test across groups", t, pvalue, variance_df=df, error=error)
    adverse_skew = max(-math.copysign(1, total) * float(np.sum(deviations**3)) / error**3, 0.0)
    df = shi_df(count - 1.0, adverse_skew)
    return GroupTest("t test across groups", t, float(two_sided_pvalue(t, df)), variance_df=df, error=error)
