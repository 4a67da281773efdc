"""Samples that have units in common, as the conditions of a within-subject design have their people."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from misspec.core.arrays import Array
from misspec.core.sample import Sample


@dataclass(frozen=True, eq=False)
class OwnUnits:
    """Those of one sample, among all that it shares."""

    codes: Array
    """Its own cluster codes or periods, or else its rows' positions, in rising order."""
    places: Array
    """Where each is among all the units."""

    def places_of(self, codes: Array) -> Array:
        return self.places[np.searchsorted(self.codes, codes)]


@dataclass(frozen=True, eq=False)
class SharedUnits:
    """Some samples of a stack, linked by the units that they share, and independent of all the others."""

    members: Mapping[int, OwnUnits]
    """By their places in the stack."""
    count: int
    is_serial: bool = False
    """Whether the units are periods, so that near ones depend on each other."""

    def count_among(self, is_chosen: Array) -> Array:
        """How many units there are in each of m choices of members: shape (members, m)."""
        has_unit = _incidence([units.places for units in self.members.values()], self.count)
        return np.asarray((sparse.csr_array(is_chosen.T) @ has_unit).count_nonzero(axis=1))


def shared_units(codes: Mapping[int, Array], labels: list[Array]) -> list[SharedUnits]:
    """The linked sets among samples, given each one's `unit_codes` and what those units are called."""
    if len({each.dtype.kind in "iuf" for each in labels}) > 1:  # one table's ids were read as text
        labels = [np.array([str(label).removesuffix(".0") for label in each], object) for each in labels]
    numbers, count = _numbered(labels)
    has_unit = _incidence(numbers, count)
    component = connected_components(has_unit @ has_unit.T)[1]

    found, keys = [], list(codes)
    for linked in np.flatnonzero(np.bincount(component) > 1):
        members = np.flatnonzero(component == linked)
        places, count = _numbered([numbers[i] for i in members])
        units = {keys[i]: OwnUnits(codes[keys[i]], own) for i, own in zip(members, places, strict=True)}
        found.append(SharedUnits(units, count))
    return found


def shared_periods(periods: Mapping[int, Array]) -> list[SharedUnits]:
    """Each series counts all the periods from its first to its last, so those that alternate are linked."""
    every = np.unique(np.concatenate(list(periods.values())))
    spans = {place: every[(every >= own[0]) & (every <= own[-1])] for place, own in periods.items()}
    return [replace(shared, is_serial=True) for shared in shared_units(spans, list(spans.values()))]


def unit_codes(sample: Sample) -> Array:
    """Those of its clusters, or else its rows' positions.

    In a survey every PSU of a stratum counts, since one with no rows still deviates from their mean. Where
    the design has a single stratum, that mean is zero.
    """
    if (sizes := sample.cluster_sizes) is None:
        return np.sort(np.concatenate(sample.total(lambda block: [block.rows], 2**18)))
    if (strata := sample.sampling.strata) is not None and len(strata.sizes) > 1:
        return np.flatnonzero(strata.occupied(sizes)[strata.of_psu])
    return np.flatnonzero(sizes)


def _numbered(labels: list[Array]) -> tuple[list[Array], int]:
    numbers, distinct = pd.factorize(np.concatenate(labels))
    return np.split(numbers, np.cumsum([len(each) for each in labels])[:-1]), len(distinct)


def _incidence(places: list[Array], count: int) -> sparse.csr_array:
    """A row for each sample, with a 1 for each of its units."""
    ends = np.cumsum([0, *map(len, places)])
    return sparse.csr_array((np.ones(ends[-1]), np.concatenate(places), ends), (len(places), count))
