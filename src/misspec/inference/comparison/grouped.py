"""Where one model has random effects, its groups become the observations of all that are compared."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.stream import Stream
from misspec.errors import InferenceError
from misspec.estimation.estimate import estimate
from misspec.inference.comparison.alignment import is_one_to_one, numberings, require_same_rows
from misspec.inference.comparison.responses import on_one_scale
from misspec.inference.comparison.rivals import Rivals, both_columns
from misspec.inference.covariance.estimators import covariance
from misspec.inference.fit import Fit
from misspec.io.table import Notes
from misspec.models.hierarchical.groups import LEVELS, Packing
from misspec.models.hierarchical.model import Hierarchical
from misspec.models.hierarchical.outer_groups import InOuterGroups
from misspec.models.hierarchical.structure import Structure, Term
from misspec.models.likelihood.model import UserModel
from misspec.models.likelihood.random import RandomLikelihood, summed
from misspec.models.likelihood.series import SeriesModel
from misspec.models.likelihood.tracing import Program
from misspec.models.regression.model import Regression


def in_same_groups(fits: Sequence[Fit], common_rows: bool) -> tuple[list[Fit], Notes]:
    """The fits with the same rows, in the same order within the same groups. Any that differ are refitted."""
    fits = [_in_memory(fit) if fit.sampling.group else fit for fit in fits]
    leader = min((fit for fit in fits if fit.sampling.group), key=lambda fit: fit.nobs)
    if users := [fit for fit in fits if isinstance(fit.estimate.model, RandomLikelihood)]:
        return [_likelihood_in_groups(fit, users[0]) for fit in fits], ()
    tables = [_rows_of(fit, leader) for fit in fits]
    used = np.zeros((len(fits), 1 + max(rows.rows.max() for rows in tables)), dtype=bool)
    for line, rows in zip(used, tables, strict=True):
        line[rows.rows] = True
    if not (shared := used.all(axis=0)).any():
        raise InferenceError("The fits have no rows in common. Fit the models to the same data.")
    for line in () if common_rows else used[1:]:
        require_same_rows(used[0], line)
    tables = [rows.take(np.flatnonzero(shared[rows.rows])).sorted_by_row() for rows in tables]
    pattern = tables[fits.index(leader)]
    found = [_regrouped(fit, rows, leader, pattern) for fit, rows in zip(fits, tables, strict=True)]
    note = f"The models were refitted on the {shared.sum():,} rows they share."
    return found, () if (used == shared).all() else (note,)


def on_one_scale_by_row(rivals: Rivals, sample: Sample) -> tuple[Rivals, Notes]:
    """Whether two likelihoods are of the same response is a question about their rows."""
    plain, tables = [], []
    for rival in rivals:
        model = rival.model
        assert isinstance(model, Hierarchical)
        plain.append(replace(rival, model=model.regression, theta=rival.theta[: model.n_fixed]))
        tables.append(model.rows(rival.own(sample.table)))
    rows = both_columns(*tables)
    (first, second), notes = on_one_scale((plain[0], plain[1]), Sample(Stream.of(rows)), rows)
    return (
        replace(rivals[0], transform=first.transform),
        replace(rivals[1], transform=second.transform),
    ), notes


def _in_memory(fit: Fit) -> Fit:
    sample = fit.estimate.sample
    if not sample.is_streamed:
        return fit
    return replace(fit, estimate=replace(fit.estimate, sample=sample.thinned(sample.n_rows)))


def _likelihood_in_groups(fit: Fit, leader: Fit) -> Fit:
    """A user's series become its observations. Any other function must have been written for groups."""
    model, sample, lead = fit.estimate.specified, fit.estimate.sample, leader.estimate.model
    if isinstance(model, RandomLikelihood) or (isinstance(model, UserModel) and model.observations != "rows"):
        return fit
    if not (isinstance(model, SeriesModel) and isinstance(model.program, Program)) or fit.sampling.is_serial:
        raise InferenceError(
            f"The observations of {leader.model} are {lead.observations}, and {fit.model} cannot be put in "
            "those groups. Write it as a Likelihood in jax.numpy with the same group=, and fit it without "
            "HAC."
        )
    whole, sample = summed(model, sample, leader.sampling.group_labels)
    if not leader.sampling.clusters and sample.n_units == sample.n_rows:  # any clusters are the groups
        sample = sample.with_sampling(clusters=(), cluster_labels=None)
        sample = sample.subset(lambda block: replace(block, clusters=None).sorted_by_row())
    found = estimate(whole, sample, None if fit.boundary else fit.estimate.theta)
    return replace(fit, estimate=found, covariance=covariance(found, "jackknife"))


def _rows_of(fit: Fit, leader: Fit) -> Block:
    """Numbered as in the leader's table."""
    model, sample = fit.estimate.specified, fit.estimate.sample
    if isinstance(model, Hierarchical):
        rows = model.rows(sample.table)
    elif type(model) is Regression and not (sample.has_counts or fit.sampling.is_serial):
        rows = sample.thinned(sample.n_rows).table
    else:
        raise InferenceError(
            f"The observations of {leader.model} are groups, and those of {fit.model} cannot be put in "
            "groups. Compare it with a plain formula, fitted with neither frequency weights nor HAC."
        )
    numbering = next(numberings(leader.estimate.sample, sample))
    return rows if numbering is None else replace(rows, rows=numbering[rows.rows])


def _regrouped(fit: Fit, rows: Block, leader: Fit, pattern: Block) -> Fit:
    """`pattern` is the leader's own rows."""
    model, lead, sample = fit.estimate.specified, leader.estimate.specified, fit.estimate.sample
    assert isinstance(lead, Hierarchical)
    codes = pattern.columns[LEVELS][:, :1]
    if isinstance(model, Hierarchical) and is_one_to_one(rows.columns[LEVELS][:, 0], codes[:, 0]):
        if _is_in_place(model, sample, rows, leader):
            return fit
    else:
        if isinstance(model, Hierarchical):
            model, rows = _with_outer_level(model, rows, lead, pattern)
        else:
            rows = replace(rows, columns={**rows.columns, LEVELS: codes})
            model = _without_effects(model, rows, lead)
        if rows.clusters is None or _are_groups(rows.clusters, codes):
            rows = replace(rows, clusters=pattern.clusters)
            own = leader.sampling
            sample = sample.with_sampling(clusters=own.clusters, cluster_labels=own.cluster_labels)
    stream = Stream.of(model.groups(rows))
    sample = Sample(stream, sample.sampling, leader.estimate.sample.index, sample.workers)
    sample = sample.with_sampling(group_labels=model.labels[0]).subset(lambda block: block)
    found = estimate(model, sample, None if fit.boundary else fit.estimate.theta)
    return replace(fit, estimate=found, covariance=covariance(found, "jackknife"), data=leader.data)


def _is_in_place(model: Hierarchical, sample: Sample, rows: Block, leader: Fit) -> bool:
    is_numbered_alike = next(numberings(leader.estimate.sample, sample)) is None
    return is_numbered_alike and len(rows) == len(model.rows(sample.table))


def _are_groups(clusters: Array, codes: Array) -> bool:
    return clusters.shape[1] == 1 and is_one_to_one(clusters[:, 0], codes[:, 0])


def _with_outer_level(
    model: Hierarchical, rows: Block, lead: Hierarchical, pattern: Block
) -> tuple[Hierarchical, Block]:
    """The same model inside the leader's groups, which get no effects. Shared levels take its names."""
    own, theirs = rows.columns[LEVELS], pattern.columns[LEVELS]
    codes = np.column_stack([theirs[:, 0], own])
    is_nested = len(np.unique(codes[:, :2], axis=0)) == len(np.unique(own[:, 0]))
    if not is_nested:
        outer, inner = lead.labels[0].name, model.labels[0].name
        raise InferenceError(
            f"The groups of {outer} and {inner} are crossed, so the two models share no independent units. "
            f"Give both random effects for the same outermost groups, and make {outer} a term in one."
        )

    def moved(term: Term) -> Term:
        pairs = zip(lead.labels, theirs.T, strict=True)
        names = (str(level.name) for level, each in pairs if is_one_to_one(each, own[:, term.level]))
        return replace(term, level=term.level + 1, group=next(names, term.group))

    rows = replace(rows, columns={**rows.columns, LEVELS: codes})
    structure, labels = Structure(tuple(map(moved, model.structure.terms))), [lead.labels[0], *model.labels]
    kind = Hierarchical if model.has_closed_form else InOuterGroups
    given = model.regression, Packing.of(rows), model.ids, lead.mean_size
    return kind(*given, structure=structure, labels=labels, n_nodes=model.n_nodes), rows


def _without_effects(model: Model, rows: Block, lead: Hierarchical) -> Hierarchical:
    """A plain regression, whose likelihood of a group is the product of its rows'."""
    assert isinstance(model, Regression)
    return replace(
        lead, regression=model, structure=Structure(), packing=Packing.of(rows), labels=lead.labels[:1]
    )
