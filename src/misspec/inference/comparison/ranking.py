"""`rank`: many models in order of TIC, with every pair tested under Holm's control."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Seed
from misspec.core.progress import progress
from misspec.errors import LimitError, MisspecError, SpecificationError, listing
from misspec.inference import calibration
from misspec.inference.comparison.groups import GroupComparison, on_common_groups
from misspec.inference.comparison.pair import common_hac, paired, refit_notes, with_hac
from misspec.inference.comparison.results import Comparison
from misspec.inference.comparison.vuong import checked_level, compare, require_fits, simulations_for, winner
from misspec.inference.fit import Fit
from misspec.inference.laws import adjust_pvalues
from misspec.inference.stack import Stack
from misspec.result import Plottable
lazy from misspec.inference.comparison.grouped import in_same_groups


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Plottable):
    table: pd.DataFrame
    """One row per model, the lowest TIC first. The interval is for its TIC minus the lowest.

    For stacks, `n_favouring` is how many groups favour it over all the others.
    """
    pairs: pd.DataFrame
    """One row per pair, with its test, its p-value before and after Holm's adjustment, and its winner."""
    comparisons: Mapping[tuple[str, str], Comparison]
    """Each pair on its own, without the adjustment."""
    alpha: float
    notes: tuple[str, ...] = ()

    view = "ranking"
    exported = ("verdict", "best", "contenders", "table", "pairs", "alpha", "notes")

    @property
    def fits(self) -> dict[str, Fit]:
        """The fits compared, in the order of `table`. With `common_rows` they may be new ones."""
        found = {n: fit for c in self.comparisons.values() for n, fit in zip(c.names, c.fits, strict=True)}
        return {name: found[name] for name in self.table.index}

    @property
    def best(self) -> str:
        """The model with the lowest TIC, whether or not its lead is significant."""
        return str(self.table.index[0])

    @property
    def contenders(self) -> tuple[str, ...]:
        """The models that no other is shown to beat."""
        return tuple(self.table.index[self.table.n_beaten_by == 0])

    @property
    def verdict(self) -> str:
        level = f"at the {100 * self.alpha:g}% level"
        level += f" over all {len(self.pairs):,} pairs" if len(self.pairs) > 1 else ""
        quoted = [f'"{name}"' for name in self.contenders]
        if len(quoted) == 1 and self.table.n_beats[self.contenders[0]] == len(self.table) - 1:
            return f"The model {quoted[0]} is closer to the truth than every other, {level}."
        if len(quoted) == 1:
            return f"The model {quoted[0]} is the only one that no other is shown to beat, {level}."
        rest = " Each of the others is beaten by some model." if len(quoted) < len(self.table) else ""
        return (
            f'The model "{self.best}" has the lowest TIC, but the data cannot tell which of '
            f"{listing(quoted)} is closest to the truth, {level}.{rest}"
        )


def rank(
    fits: Mapping[str, Fit | Stack] | Iterable[Fit | Stack],
    *,
    alpha: float = 0.05,
    common_rows: bool = False,
    n_simulations: int | None = None,
    rng: Seed = 0,
    executor: Any = None,
) -> Ranking:
    """Order models of the same observations by TIC, and test every pair as `compare` does.

    Parameters
    ----------
    fits
        A dict from names to fits, or a list of fits. They may all be stacks, as for `compare`.
    alpha
        The chance of any false verdict among all the pairs.
    common_rows, n_simulations, rng, executor
        As in `compare`.

    Returns
    -------
    Ranking
        The `table` of models, the tests of all `pairs`, and the `contenders` that none is shown to beat.

    Examples
    --------
    >>> import misspec as ms
    >>> terms = ["idp", "disea", "lncoins"]
    >>> ms.rank({x: ms.fit(f"mdvis ~ {x}", "examples/randhie.csv", "poisson") for x in terms}).best
    'disea'

    References
    ----------
    Holm, S. (1979). A simple sequentially rejective multiple test procedure. Scandinavian Journal of
    Statistics, 6, 65-70.

    Vuong, Q. H. (1989). Likelihood ratio tests for model selection and non-nested hypotheses.
    Econometrica, 57, 307-333.
    """
    named = _named(fits)
    n_pairs = math.comb(len(named), 2)
    if n_pairs > checked_level(alpha) * calibration.SHI_DRAWS:
        most = int((1 + math.sqrt(1 + 8 * alpha * calibration.SHI_DRAWS)) / 2)
        raise LimitError(f"There are {len(named):,} models, and at alpha = {alpha} the limit is {most}.")
    options: dict[str, Any] = {
        "n_simulations": simulations_for(n_simulations, alpha / n_pairs),
        "rng": rng,
        "executor": executor,
    }
    are_stacks = isinstance(next(iter(named.values())), Stack)
    named, notes = (_stacks_alike if are_stacks else _alike)(named, common_rows)

    comparisons = {}
    for names in progress(itertools.combinations(named, 2), n_pairs, "Comparing"):
        try:
            first, second = (named[name] for name in names)
            comparisons[names] = compare(first, second, alpha=alpha, names=names, **options)
        except MisspecError as error:
            raise type(error)(f'Comparing "{names[0]}" with "{names[1]}": {error}') from error
    pairs = _pairs(list(comparisons.values()), alpha)
    notes += tuple(note for comparison in comparisons.values() for note in comparison.notes)
    return Ranking(_table(named, comparisons, pairs), pairs, comparisons, alpha, tuple(dict.fromkeys(notes)))


def _named(fits: Any) -> dict[str, Any]:
    listed = list(fits.values() if isinstance(fits, Mapping) else fits) if isinstance(fits, Iterable) else []
    if len(listed) < 2:
        raise SpecificationError("rank needs a dict or list of at least two fits.")
    require_fits(listed)
    names = [str(name) for name in fits] if isinstance(fits, Mapping) else [fit.model for fit in listed]
    uses = Counter(names)
    distinct = [f"{name} ({place})" if uses[name] > 1 else name for place, name in enumerate(names, 1)]
    return dict(zip(distinct, listed, strict=True))


def _alike(named: dict[str, Fit], common_rows: bool) -> tuple[dict[str, Fit], tuple[str, ...]]:
    """The fits on the same rows and with the same HAC, so that each has one TIC."""
    fits, notes = list(named.values()), tuple[str, ...]()
    if any(fit.sampling.group for fit in fits):
        fits, notes = in_same_groups(fits, common_rows)
    hac = common_hac(fits)
    fits = [with_hac(fit, hac) for fit in fits]

    def on_shared_rows(first: Fit, second: Fit) -> tuple[Fit, Fit]:
        pair = paired(first, second, True)
        return pair.originals or pair.fits

    if common_rows:
        shared = fits[0]
        for fit in fits[1:]:
            shared = on_shared_rows(shared, fit)[0]
        refitted = [shared, *(on_shared_rows(shared, fit)[1] for fit in fits[1:])]
        fits, notes = refitted, refit_notes(shared) if refitted != fits else ()
    return dict(zip(named, fits, strict=True)), notes


def _stacks_alike(named: dict[str, Stack], common_rows: bool) -> tuple[dict[str, Stack], tuple[str, ...]]:
    stacks, notes = on_common_groups(list(named.values()), list(named))
    groups = {
        group: _alike(dict(zip(named, (stack[group] for stack in stacks), strict=True)), common_rows)
        for group in stacks[0]
    }
    if any(refitted for _, refitted in groups.values()):
        notes += ("The models were refitted on the observations they share.",)
    return {
        name: replace(stack, fits={group: fits[name] for group, (fits, _) in groups.items()})
        for name, stack in zip(named, stacks, strict=True)
    }, notes


def _pairs(comparisons: list[Comparison], alpha: float) -> pd.DataFrame:
    adjusted = adjust_pvalues(np.array([comparison.pvalue for comparison in comparisons]))
    rows = [
        (*c.names, c.relation, c.method, c.pvalue, p, c.names[winner(c, c.test)] if p <= alpha else None)
        for c, p in zip(comparisons, adjusted, strict=True)
    ]
    columns = ["first", "second", "relation", "method", "pvalue", "adjusted_pvalue", "closer"]
    return pd.DataFrame(rows, columns=columns)


def _table(
    named: Mapping[str, Fit | Stack], comparisons: Mapping[tuple[str, str], Comparison], pairs: pd.DataFrame
) -> pd.DataFrame:
    """Each model is placed against the first, whose own scale is that of any pair with a Jacobian."""
    leader, *others = named
    against = [comparisons[leader, name] for name in others]
    anchor = next((c for c in against if c.pair.has_jacobian), against[0]).criteria["first"]
    table = pd.DataFrame([anchor, *(anchor - c.criteria.difference for c in against)], list(named))
    sizes = [sum(len(fit.names) + fit.estimate.n_absorbed for fit in each.parts) for each in named.values()]
    table.insert(0, "k", sizes)
    table.insert(1, "loglik", table.k - table.aic / 2)
    if isinstance(against[0], GroupComparison):
        leads = pd.DataFrame({leader: 0.0, **{c.names[1]: -c.contributions for c in against}})
        table["n_favouring"] = (leads.rank(axis=1, method="max", ascending=False) == 1).sum()
    table = table.sort_values("tic", kind="stable")

    best, intervals = table.index[0], []
    for name in table.index[1:]:
        tic = (comparisons.get((name, best)) or comparisons[best, name]).criteria.loc["tic"]
        intervals.append((tic.lower, tic.upper) if (name, best) in comparisons else (-tic.upper, -tic.lower))
    table["difference"] = table.tic - table.tic.iloc[0]
    table[["lower", "upper"]] = [(np.nan, np.nan), *intervals]
    decided = pairs[pairs.closer.notna()]
    losers = decided["first"].where(decided.closer != decided["first"], decided["second"])
    table["n_beats"] = [int((decided.closer == name).sum()) for name in table.index]
    table["n_beaten_by"] = [int((losers == name).sum()) for name in table.index]
    return table
