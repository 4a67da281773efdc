"""Fits side by side, for tests between groups (Golden 1995, eq. 21)."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.shared_units import SharedUnits, shared_periods, shared_units, unit_codes
from misspec.core.timeline import Timeline
from misspec.errors import InferenceError, SpecificationError, listing, suggestion
from misspec.inference.covariance.estimators import Covariance
from misspec.inference.covariance.hac import HAC, with_periods
from misspec.inference.covariance.joint import joint_covariance
from misspec.inference.estimates import Estimates
from misspec.inference.fit import Fit
from misspec.inference.influence.labels import unit_labels
from misspec.io.read_options import Files


@dataclass(frozen=True, eq=False, repr=False)
class Stack(Estimates):
    """Parameters are named "group.parameter". Each group keeps its own covariance as its block, C_g / n_g."""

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

    def of_groups(self, groups: Sequence[str]) -> Self:
        """The stack of these groups alone, in this order."""
        places = pd.Index(self.fits).get_indexer(groups)
        index = None if self.index is None else self.index[places]
        return replace(self, fits={group: self.fits[group] for group in groups}, index=index, failed={})

    def with_cov(self, cov: str | HAC) -> Self:
        first = self.parts[0]
        model, sample = first.estimate.model, first.estimate.sample
        choice: Any = cov
        if (isinstance(cov, HAC) or cov == "hac") and not all(shared.is_serial for shared in self.sharing):
            raise InferenceError("The fits share units, and their joint covariance takes no HAC.")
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

    @functools.cached_property
    def sharing(self) -> Sequence[SharedUnits]:
        kinds = defaultdict[Hashable, dict[int, Fit]](dict)
        for place, fit in enumerate(self.parts):
            if self.index is None or fit.sampling.clusters or _named_periods(fit):  # no row is in two groups
                kinds[_kind_of_unit(fit)][place] = fit
        return [shared for alike in kinds.values() if len(alike) > 1 for shared in _shared(alike)]

    @functools.cached_property
    def _joint(self) -> list[Covariance]:
        """One for each of `sharing`."""
        parts = self.parts
        return [
            joint_covariance(
                shared,
                [parts[i].estimate for i in shared.members],
                [parts[i].covariance for i in shared.members],
            )
            for shared in self.sharing
        ]

    def independent(self, contrasts: Array) -> list[tuple[Covariance, Array]]:
        parts, pieces = self.parts, []
        ends = np.cumsum([len(fit.names) for fit in parts])
        split = np.split(contrasts, ends[:-1], axis=1)
        rows = [own @ fit.estimate.basis for own, fit in zip(split, parts, strict=True)]
        left = {place for place, own in enumerate(rows) if own.any()}
        for j, shared in enumerate(self.sharing):
            if len(left & set(shared.members)) > 1:
                pieces.append((self._joint[j], np.hstack([rows[place] for place in shared.members])))
                left -= set(shared.members)
        return pieces + [(parts[place].covariance, rows[place]) for place in sorted(left)]

    @functools.cached_property
    def _errors(self) -> Array:
        return np.concatenate([fit._errors for fit in self.parts])

    @property
    def model(self) -> str:
        return " and ".join(dict.fromkeys(fit.model for fit in self.parts))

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
        overall = self.overall_notes
        own = [
            f"{group}: {note}"
            for group, fit in self.fits.items()
            for note in fit.notes
            if note not in overall
        ]
        return (*own, *overall)

    @functools.cached_property
    def overall_notes(self) -> tuple[str, ...]:
        """Those about the whole stack, and those that every group has."""
        each = [fit.notes for fit in self.parts]
        notes = [note for note in each[0] if all(note in own for own in each)]
        if self.sharing:
            sampling = self.parts[next(iter(self.sharing[0].members))].sampling
            units = f"{sampling.unit}s" + "".join(f" of {name}" for name in sampling.clusters)
            units = "periods" if self.sharing[0].is_serial else units
            notes.append(f"Some groups share {units}, so tests between them use their joint covariance.")
        if count := len(self.failed):
            notes.append(
                f"Skipped {count:,} of {count + len(self.fits):,} groups, with no fit: "
                f"{listing(self.failed, most=count)}. The reasons are in failed. Such groups tend to be "
                "extreme, so the others may not stand for them."
            )
        return (*notes, *self.data_notes)


def group_name(key: Any) -> str:
    """A group of several columns has their values joined by colons."""
    return ":".join(str(value).removesuffix(".0") for value in (key if isinstance(key, tuple) else [key]))


def stack(fits: Mapping[Any, Fit] | Sequence[Fit]) -> Stack:
    """Join fits, so that `wald` can compare their parameters.

    Fits that share units get their joint covariance. Those are clusters with the same label in a column of
    the same name, a survey's PSUs, or without clusters, rows of the same table or the periods of its `time`.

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
        if reason := _unmatchable(a, b):
            raise InferenceError(f"The fits {listing([first, second])} are not independent, and {reason}")
    return Stack(named)


def _kind_of_unit(fit: Fit) -> Hashable:
    """Fits can share units only if they are of one kind. Matching units that are unrelated does no harm."""
    sampling = fit.sampling
    source = str(fit.data) if isinstance(fit.data, str | os.PathLike | Files) else id(fit.data)
    if (strata := sampling.strata) is not None:  # strata tell a survey, though its table was copied
        return "PSUs", strata.of_psu.tobytes(), source if len(strata.sizes) == 1 else None
    if sampling.clusters:
        return "clusters", sampling.clusters[0]
    if sampling.group:
        return "clusters", sampling.group
    if _named_periods(fit):
        return "periods", source
    return fit.estimate.model.observations, source


def _named_periods(fit: Fit) -> Timeline | None:
    """The timeline of a HAC with `time`. Without it, nothing says which rows of two series coincide."""
    timeline = fit.covariance.timeline
    return None if timeline is None or timeline.time is None else timeline


def _shared(fits: Mapping[int, Fit]) -> list[SharedUnits]:
    """Clusters and the groups of random effects go by their labels, and rows and PSUs by their positions."""
    if periods := {place: line.marks[0] for place, fit in fits.items() if (line := _named_periods(fit))}:
        return shared_periods(periods)
    estimates = {place: fit.estimate for place, fit in fits.items()}
    codes = {place: unit_codes(estimate.sample) for place, estimate in estimates.items()}
    labels = dict(codes)
    for place, estimate in estimates.items():
        sampling = estimate.sample.sampling
        if sampling.strata is None and (sampling.clusters or sampling.group):
            labels[place] = unit_labels(estimate, codes[place]).to_numpy()
    return shared_units(codes, list(labels.values()))


def _unmatchable(a: Fit, b: Fit) -> str | None:
    """Why two fits that depend on each other have no joint covariance, if that is so."""
    samples = a.estimate.sample, b.estimate.sample
    if _kind_of_unit(a) != _kind_of_unit(b):
        if _same_observations(a, b):
            return "their units cannot be matched. Fit both to one table, with the same cluster or time."
        return None
    if (first := _named_periods(a)) and (second := _named_periods(b)):
        if np.array_equal(np.asarray(first.period_of_row), np.asarray(second.period_of_row)):
            return None
        return "their periods cannot be matched. Give both the same HAC."
    has_repeats = not a.sampling.clusters and any(sample.has_counts for sample in samples)
    is_plain = not has_repeats and not any(f.sampling.is_two_way or f.sampling.is_serial for f in (a, b))
    if is_plain or not _shared({0: a, 1: b}):
        return None
    return (
        "their joint covariance takes no two-way clusters, HAC without time, or frequency weights without "
        "clusters. Fit one model with an interaction, or use compare."
    )


def _same_source(a: Fit, b: Fit) -> bool:
    return a.data is b.data or (isinstance(a.data, str | os.PathLike | Files) and str(a.data) == str(b.data))


def _same_observations(a: Fit, b: Fit) -> bool:
    """They share rows of one table or file, or all their values are equal."""
    first, second = (fit.estimate.sample.thinned(10_000).table for fit in (a, b))
    if _same_source(a, b):
        return bool(np.isin(first.rows, second.rows).any())
    if any(values.dtype == object for values in first.columns.values()):  # groups of rows, of any lengths
        return a.loglik == b.loglik
    return first.columns.keys() == second.columns.keys() and all(
        np.array_equal(values, second.columns[name]) for name, values in first.columns.items()
    )
