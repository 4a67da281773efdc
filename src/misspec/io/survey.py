"""Learn a survey's strata and PSUs from all the rows, before any are left out of the fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.cluster_sizes import IdCounts
from misspec.core.sample import Census, Sample
from misspec.core.sampling import Sampling
from misspec.core.strata import Strata
from misspec.errors import DataError, SpecificationError, listing, spelt
from misspec.io.columns.levels import ids_of, labels_of, places_in
from misspec.io.complete_rows import as_weights, complete_rows
from misspec.io.table import Notes

DESIGN_ROLES = ("strata", "cluster", "fpc")
"""The columns that say how the PSUs were drawn."""
MOST_NUMBERED_PSUS, FEWEST_ROWS_PER_NUMBER = 4, 50
"""So few clusters, of so many rows each, look like PSUs that were numbered within their strata."""


def is_survey(roles: Mapping[str, str]) -> bool:
    """Whether the variance depends on more than the clusters of the fitted rows."""
    if "strata" not in roles and "fpc" not in roles:
        return "subset" in roles and "cluster" in roles and "cluster 2" not in roles
    if "cluster 2" in roles:
        raise SpecificationError(
            f"A survey's clusters are its primary sampling units, so give {spelt('cluster')} one column. "
            "Later stages of sampling need no column."
        )
    if "freq_weights" in roles and "cluster" not in roles:
        raise SpecificationError(
            f"Without {spelt('cluster')}, each row is one sampling unit and cannot stand for several. "
            f"Repeat the rows, or pass sampling weights as {spelt('weights')}."
        )
    return True


def missing_strata_notes(sample: Sample) -> Notes:
    """Taken as clusters, such numbers can give errors twenty times too small. With weights, refuse."""
    sampling, count = sample.sampling, sample.n_units
    if len(sampling.clusters) != 1 or (sampling.strata is not None and sampling.strata.name is not None):
        return ()
    count = count if sampling.strata is None else int(sampling.strata.sizes.sum())
    if count > MOST_NUMBERED_PSUS or sample.nobs < FEWEST_ROWS_PER_NUMBER * count:
        return ()
    text = (
        f"{sampling.clusters[0]} has only {count} values in {sample.nobs:,} rows. If it numbers a survey's "
        f"PSUs within each stratum, pass {spelt('strata')} as well, or the errors mean nothing."
    )
    if sampling.weights is None:
        return (text,)
    raise DataError(f"{text} If there are just {count} PSUs, pass a constant column as {spelt('strata')}.")


def missing_weights_notes(sampling: Sampling) -> Notes:
    """R's survey package would make weights of the fractions, so its users may leave them out."""
    if sampling.strata is None or sampling.weights is not None or np.ptp(sampling.strata.fractions) < 0.001:
        return ()
    return (
        f"By {sampling.strata.fpc}, the strata were sampled at different rates, but the rows count equally. "
        f"Unless later stages even that out, pass {spelt('weights')} to describe the population.",
    )


def count_psus(roles: Mapping[str, str], block: Block) -> IdCounts:
    """The number of complete rows with each pair of PSU and stratum."""
    return IdCounts.of(_ids(roles, block))


def count_design(roles: Mapping[str, str], raw: Block) -> tuple[IdCounts, IdCounts] | None:
    """A block's distinct pairs of PSU and stratum, and of stratum and fpc."""
    own = {role: roles[role] for role in DESIGN_ROLES if role in roles}
    block, _ = complete_rows(own, Block({name: raw.columns[name] for name in own.values()}, raw.rows))
    if not len(block):
        return None
    psus, strata = _ids(roles, block)
    fpc = as_weights(block.columns[roles["fpc"]]) if "fpc" in roles else np.zeros(len(block))
    if isinstance(fpc, pd.Categorical) or (fpc < 0).any():
        raise DataError(
            f"{roles['fpc']!r} must hold the number of PSUs in each stratum's population, or the fraction of "
            "them that was drawn, but it has labels or negative numbers. Correct it."
        )
    return IdCounts.of([psus, strata]), IdCounts.of([strata, fpc])


@dataclass(frozen=True, eq=False)
class Survey:
    """The design, and the way from a row's ids to the code of its PSU."""

    roles: Mapping[str, str]
    strata: Strata
    stratum_ids: pd.Index
    psu_ids: pd.Index
    pairs: pd.Index
    """For each code, stratum * len(psu_ids) + PSU. The same id in two strata is two PSUs."""
    stratum_labels: Array

    @classmethod
    def learn(cls, roles: Mapping[str, str], shown: Block, psus: IdCounts, fpcs: IdCounts) -> Survey:
        """From the total of `count_design`, and some rows that give the columns' types."""
        (psu, psu_ids), (stratum, stratum_ids) = (pd.factorize(ids) for ids in psus.merged()[0])
        stratum_ids, psu_ids = pd.Index(stratum_ids), pd.Index(psu_ids)
        pairs = np.sort(stratum * len(psu_ids) + psu)
        labels = labels_of(shown.columns[roles["strata"]], stratum_ids) if "strata" in roles else np.zeros(1)

        owners, values = fpcs.merged()[0]
        owners = places_in(stratum_ids, owners)
        if (varies := np.bincount(owners) > 1).any():
            raise DataError(
                f"{roles['fpc']!r} varies within {_named(roles, labels[varies])}. It must be one number for "
                "each stratum: the PSUs in its population, or the fraction of them that was drawn."
            )
        sizes = np.bincount(stratum)
        fractions = _fractions(roles, values[np.argsort(owners)], sizes, labels)
        of_psu = pairs // len(psu_ids)
        strata = Strata(roles.get("strata"), of_psu, sizes, fractions, roles.get("fpc"), "cluster" in roles)
        return cls(roles, strata, stratum_ids, psu_ids, pd.Index(pairs), labels)

    def codes(self, block: Block) -> Array:
        """The code of each complete row's PSU, or -1 if it was not there before."""
        return self._codes(*_ids(self.roles, block))

    def described(self, sampling: Sampling, shown: Block, index: pd.Index | None) -> Sampling:
        name, labels = self.roles.get("cluster", "row"), self._psu_labels(shown, index)
        return replace(sampling, clusters=(name,), cluster_labels=labels, strata=self.strata)

    def counted(self, census: Census, fitted: IdCounts) -> Census:
        """The census with the sizes of the PSUs, from `count_psus` of the rows of the fit."""
        ids, rows = fitted.merged()
        sizes = np.bincount(self._codes(*ids), rows, len(self.pairs)).astype(np.int64)
        self._require_variance(sizes)
        n_spanning = len(rows) if self.strata.has_clusters else 0
        return replace(census, cluster_sizes=sizes, n_spanning=n_spanning)

    def _codes(self, psu_ids: Array, stratum_ids: Array) -> Array:
        psu, stratum = places_in(self.psu_ids, psu_ids), places_in(self.stratum_ids, stratum_ids)
        return np.where(psu < 0, -1, places_in(self.pairs, stratum * len(self.psu_ids) + psu))

    def _psu_labels(self, shown: Block, index: pd.Index | None) -> Array:
        """What to call the PSU of each code."""
        ids = self.psu_ids[self.pairs % len(self.psu_ids)]
        if not self.strata.has_clusters:
            return np.asarray(ids if index is None else index[ids])
        labels = labels_of(shown.columns[self.roles["cluster"]], ids)
        if len(self.psu_ids) == len(self.pairs):
            return labels
        strata = self.stratum_labels[self.strata.of_psu]
        names = [f"{_text(a)} in {self.strata.name} {_text(b)}" for a, b in zip(labels, strata, strict=True)]
        return np.array(names, dtype=object)

    def _require_variance(self, cluster_sizes: Array) -> None:
        """Each stratum with rows in the fit must have two PSUs, unless all of its PSUs were drawn."""
        strata = self.strata
        is_sampled = (strata.occupied(cluster_sizes) > 0) & (strata.fractions < 1)
        if not is_sampled.any():
            raise DataError(
                f"By {strata.fpc!r}, every PSU of the population is in the sample, so there is no sampling "
                f"error. To generalise beyond that population, remove {spelt('fpc')}."
            )
        if not (is_alone := is_sampled & (strata.sizes == 1)).any():
            return
        if strata.name is None:
            raise DataError("All rows are in one cluster. Clustering needs at least two.")
        raise DataError(
            f"There is only one PSU in {_named(self.roles, self.stratum_labels[is_alone])}, and a variance "
            f"needs two. If rows were removed, pass them all and choose with {spelt('subset')}. If the PSU "
            f"was certain to be drawn, give {spelt('fpc')} a column of sampling fractions that is 1 there, "
            "and 0 where there is no correction. Otherwise merge the stratum with a similar one: give its "
            "rows that stratum's id, and a PSU id that is new to it."
        )


def _fractions(roles: Mapping[str, str], fpc: Array, sizes: Array, labels: Array) -> Array:
    """Values of at most 1 are fractions already. If any is larger, they all count the population's PSUs."""
    if fpc.max() <= 1:
        return fpc
    if (is_short := fpc < sizes).any():
        raise DataError(
            f"{roles['fpc']!r} is less than the number of PSUs drawn from {_named(roles, labels[is_short])}. "
            "Give every stratum the number of PSUs in its population, or give them all sampling fractions."
        )
    return sizes / fpc


def _ids(roles: Mapping[str, str], block: Block) -> tuple[Array, Array]:
    """Of each row's PSU and stratum."""
    strata = ids_of(block.columns[roles["strata"]]) if "strata" in roles else np.zeros(len(block), dtype=int)
    return ids_of(block.columns[roles["cluster"]]) if "cluster" in roles else block.rows, strata


def _named(roles: Mapping[str, str], labels: Array) -> str:
    if "strata" not in roles:
        return "the sample"
    which = "the stratum" if len(labels) == 1 else "each of the strata"
    return f"{which} {roles['strata']} = {listing(map(_text, labels))}"


def _text(label: object) -> str:
    return str(label).removesuffix(".0")
