"""Independent fits side by side, for tests between groups (Golden 1995, eq. 21)."""

import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.core.sample import Sample
from misspec.errors import InferenceError, SpecificationError, listing, suggestion
from misspec.inference.covariance.hac import HAC, with_periods
from misspec.inference.estimates import Estimates
from misspec.inference.fit import Fit
from misspec.io.read_options import Files


@dataclass(frozen=True, eq=False, repr=False)
class Stack(Estimates):
    """Parameters are named "group.parameter". Each group keeps its own covariance, C_g / n_g."""

    fits: Mapping[str, Fit]
    data_notes: tuple[str, ...] = ()
    index: pd.Index | None = None
    """The values of `by` for each fit."""
    failed: Mapping[str, str] = field(default_factory=dict)
    """The groups that were skipped, each with the reason."""

    view = "fit"
    exported = ("params", "se", "pvalues", "vcov", "nobs", "fits", "failed", "is_long_tailed", "notes")

    def __getitem__(self, group: Any) -> Fit:
        name = str(group) if str(group) in self.fits else group_name(group)
        if name in self.failed:
            raise SpecificationError(f"The group {name} was skipped. {self.failed[name]}")
        if name not in self.fits:
            raise SpecificationError(f"There is no group {group!r}. {suggestion(name, self.fits)}")
        return self.fits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.fits)

    def with_cov(self, cov: str | HAC) -> Self:
        first = self.parts[0]
        model, sample = first.estimate.model, first.estimate.sample
        choice: Any = cov
        tables = {(id(fit.data), id(fit.sampling.by), fit.estimate.model.observations) for fit in self.parts}
        if len(tables) == 1 and model.observations == "rows":  # so its periods are read once
            choice = with_periods(cov, first.data, model, sample)
        return replace(self, fits={group: fit.with_cov(choice) for group, fit in self.fits.items()})

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{group}.{name}" for group, fit in self.fits.items() for name in fit.names)

    @property
    def parts(self) -> Sequence[Fit]:
        return list(self.fits.values())

    @property
    def by_group(self) -> pd.DataFrame:
        """The estimates, with a row for each group and a column for each parameter."""
        index = pd.Index(self.fits, name="group") if self.index is None else self.index.copy()
        return pd.DataFrame([dict(zip(fit.names, fit.values, strict=True)) for fit in self.parts], index)

    @property
    def nobs(self) -> int:
        return sum(fit.nobs for fit in self.parts)

    @property
    def notes(self) -> tuple[str, ...]:
        """Those that all groups share are given once."""
        each = {group: fit.notes for group, fit in self.fits.items()}
        shared = [note for note in next(iter(each.values())) if all(note in notes for notes in each.values())]
        own = [f"{group}: {note}" for group, notes in each.items() for note in notes if note not in shared]
        return (*self.skipped_notes, *own, *shared, *self.data_notes)

    @property
    def skipped_notes(self) -> tuple[str, ...]:
        if not self.failed:
            return ()
        count, names = len(self.failed), listing(self.failed, most=len(self.failed))
        return (
            f"Skipped {count:,} of {count + len(self.fits):,} groups, with no fit: {names}. The reasons are "
            "in failed. Such groups tend to be extreme, so the others may not stand for them.",
        )


def group_name(key: Any) -> str:
    """A group of several columns has their values joined by colons."""
    return ":".join(str(value).removesuffix(".0") for value in (key if isinstance(key, tuple) else [key]))


def stack(fits: Mapping[Any, Fit] | Sequence[Fit]) -> Stack:
    """Join fits to independent samples, so that `wald` can compare their parameters.

    Parameters
    ----------
    fits
        A dict of fits by the names of their groups, or a list, which is named g1, g2 and so on.

    Returns
    -------
    Stack
        Its parameters are named "group.parameter".

    Examples
    --------
    >>> import misspec as ms
    >>> young = ms.fit("y ~ 1", {"y": [3, 5, 4, 6, 7]}, "poisson")
    >>> old = ms.fit("y ~ 1", {"y": [1, 3, 2, 2, 4]}, "poisson")
    >>> both = ms.stack({"young": young, "old": old})
    >>> round(ms.wald(both, "young.Intercept = old.Intercept").pvalue, 3)
    0.037
    """
    fits = fits if isinstance(fits, Mapping | Sequence) else [fits]
    pairs = fits.items() if isinstance(fits, Mapping) else ((f"g{i + 1}", fit) for i, fit in enumerate(fits))
    named = {str(group): fit for group, fit in pairs}
    if len(named) < 2 or len(named) < len(fits) or not all(isinstance(fit, Fit) for fit in named.values()):
        raise SpecificationError(
            'stack takes two or more fits with distinct names, as in {"young": a, "old": b}.'
        )
    for (first, a), (second, b) in itertools.combinations(named.items(), 2):
        if _same_observations(a, b):
            raise InferenceError(
                f"The fits {listing([first, second])} are to the same observations, so they are not "
                "independent. Fit one model with an interaction, or use compare."
            )
        if _same_source(a, b) or _are_subpopulations(a, b):
            remedy = "Fit one model to both subsets, with an interaction."
            require_separate_strata([a.estimate.sample, b.estimate.sample], remedy)
    return Stack(named)


def require_separate_strata(samples: Sequence[Sample], remedy: str) -> None:
    """Subpopulations of one survey are independent if they share no PSU, and each lies in strata of its own.

    Where the design has a single stratum, each one's scores have mean zero in it, so they may share that.
    """
    designs = [sample.sampling.strata for sample in samples]
    strata = designs[0]
    if strata is None or not all(
        each is not None and np.array_equal(each.of_psu, strata.of_psu) for each in designs
    ):
        return
    used = np.concatenate([np.flatnonzero(np.asarray(sample.cluster_sizes)) for sample in samples])
    in_strata = sum(strata.occupied(np.asarray(sample.cluster_sizes)) > 0 for sample in samples)
    shares_psus = np.bincount(used).max() > 1
    if shares_psus or (len(strata.sizes) > 1 and np.max(in_strata) > 1):
        raise InferenceError(
            f"The groups share {'PSUs' if shares_psus else 'strata'} of the survey, so their estimates are "
            f"not independent. {remedy}"
        )


def _same_source(a: Fit, b: Fit) -> bool:
    return a.data is b.data or (isinstance(a.data, str | os.PathLike | Files) and str(a.data) == str(b.data))


def _are_subpopulations(a: Fit, b: Fit) -> bool:
    """Different subsets of one stratified design are from one survey, though its table was copied."""
    strata = a.sampling.strata
    return strata is not None and len(strata.sizes) > 1 and a.sampling.subset != b.sampling.subset


def _same_observations(a: Fit, b: Fit) -> bool:
    """They share rows of one table or file, or all their values are equal."""
    first, second = (fit.estimate.sample.thinned(10_000).table for fit in (a, b))
    if _same_source(a, b):
        return bool(np.isin(first.rows, second.rows).any())
    return first.columns.keys() == second.columns.keys() and all(
        np.array_equal(values, second.columns[name]) for name, values in first.columns.items()
    )
