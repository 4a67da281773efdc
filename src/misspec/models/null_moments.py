"""Second moments of the scores and of g g' - H under the model itself, where they have a closed form."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import Model
from misspec.core.products import cross_product
from misspec.core.terms import weighted
from misspec.models.families.binary import BINARY, binomial_logpdf
from misspec.models.families.continuous import gaussian_logpdf
from misspec.models.families.counts import poisson_logpdf
from misspec.models.index_terms import IndexTerms, copies
from misspec.models.quadratic_forms import Probes, discrepancies
from misspec.models.regression import Regression

Pair = tuple[int, int]


class Moments(NamedTuple):
    """Expected products in each row, of slopes s_j and of d_jm = s_j s_m + their second derivative."""

    dd: dict[tuple[Pair, Pair], Array]
    """Each unordered pair once. Those left out are zero."""
    ds: dict[tuple[Pair, int], Array]
    ss: list[Array]
    """The slopes are uncorrelated in all these families."""


Formula = Callable[[Regression, Array, Block, IndexTerms], Moments]


def has_null_moments(model: Model) -> bool:
    return _formula(model) is not None


def null_moments(model: Model, theta: Array, block: Block, probes: Probes) -> tuple[Array, Array, Array]:
    """With m = tr(L (g g' - H)), the sums over rows of E[m m'], E[m g'] and E[g g'], for a batch of theta."""
    formula = _formula(model)
    assert formula is not None and isinstance(model, Regression)
    terms = model.evaluate(theta, block)
    moments = formula(model, theta, block, terms)
    pairs = {pair for both in moments.dd for pair in both}
    forms = {(j, m): copies(j, m) * probes.forms(terms, j, m) for j, m in pairs}

    def expected(left: Array, right: Array, products: Array) -> Array:
        products = weighted(products, block.counts)
        if len(left) == len(right) == 1:
            shared = left[0]
            return cross_product(shared, shared if right is left else right[0], products)
        return (left * products[:, None]) @ right.swapaxes(1, 2)

    size, k = len(theta), theta.shape[1]
    mm, mg, gg = (
        np.zeros((size, *[len(probes)] * 2)),
        np.zeros((size, len(probes), k)),
        np.zeros((size, k, k)),
    )
    for (a, b), products in moments.dd.items():
        part = expected(forms[a], forms[b], products)
        mm += part if a == b else part + part.swapaxes(1, 2)
    for (a, j), products in moments.ds.items():
        mg[..., terms.slices[j]] += expected(forms[a], terms.designs[j][None], products)
    for place, x, products in zip(terms.slices, terms.designs, moments.ss, strict=True):
        gg[:, place, place] = cross_product(x, x, weighted(products, block.counts))
    return mm, mg, gg


def mean_coefficients(model: Model) -> slice:
    """The entries of theta in a regression's first linear predictor."""
    assert isinstance(model, Regression)
    return model.slices[0]


def _formula(model: Model) -> Formula | None:
    if not isinstance(model, Regression) or model.is_quasi or model.family.traits.varying:
        return None
    if model.family in BINARY:
        return _binary
    logpdf = model.family.logpdf
    return _FORMULAS.get(getattr(logpdf, "func", logpdf))  # a constant number of trials is bound to it


def _single(dd: Array, ds: Array, ss: Array) -> Moments:
    return Moments({((0, 0), (0, 0)): dd}, {((0, 0), 0): ds}, [ss])


def _binary(model: Regression, theta: Array, block: Block, terms: IndexTerms) -> Moments:
    """Two variables of mean zero that depend on one binary y have E[a b] = -a(y) b(1 - y)."""
    other = model.evaluate(theta, replace(block, draws={"y": 1 - block.column("y")}))
    own, slope = -discrepancies(terms)[0, 0], other.slopes[0]
    products = own * discrepancies(other)[0, 0], own * slope, -terms.slopes[0] * slope
    return _single(*(np.where(np.isfinite(each), each, 0.0) for each in products))  # 0 * inf, if y is certain


def _poisson(model: Regression, theta: Array, block: Block, terms: IndexTerms) -> Moments:
    mean = -terms.derivative(2)[0, 0]
    return _single(mean + 2 * mean**2, mean, mean)


def _binomial(model: Regression, theta: Array, block: Block, terms: IndexTerms) -> Moments:
    assert model.family.mean is not None
    variance, trials = (
        -terms.derivative(2)[0, 0],
        np.maximum(model.family.mean(np.inf, **model.extras(block)), 1),
    )
    return _single(variance + variance**2 * (2 - 6 / trials), -terms.derivative(3)[0, 0, 0], variance)


def _gaussian(model: Regression, theta: Array, block: Block, terms: IndexTerms) -> Moments:
    """In Hermite polynomials of the residual, d is He2 / sigma^2, He3 / sigma and He4 + 2 He2."""
    precision = np.exp(-2 * theta[:, -1:])
    one, variance, skew, tails = np.ones_like(precision), (0, 0), (0, 1), (1, 1)
    dd = {
        (variance, variance): 2 * precision**2,
        (variance, tails): 4 * precision,
        (skew, skew): 6 * precision,
        (tails, tails): 32 * one,
    }
    return Moments(dd, {(variance, 1): 2 * precision, (tails, 1): 4 * one}, [precision, 2 * one])


_FORMULAS: dict[object, Formula] = {
    poisson_logpdf: _poisson,
    binomial_logpdf: _binomial,
    gaussian_logpdf: _gaussian,
}
