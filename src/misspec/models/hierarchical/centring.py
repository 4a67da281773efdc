"""The standard deviations and correlations that a term would have if its slopes' variables were centred.

The reported ones are curved functions of these, and for a variable such as the year they are almost
perfectly correlated. So whatever depends on the choice of parameters is done in the centred ones.
"""

from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.models.hierarchical.structure import Factor, Rank, Term


def is_off_centre(term: Term) -> bool:
    """On a bound, the two sets of parameters are left as one."""
    return term.centred_basis is not None and set(term.ranks) == {Rank.FREE}


def centred_values(term: Term, values: Array) -> Array:
    """From a batch of the reported parameters, shape (R, v)."""
    assert term.centred_basis is not None
    q, (a, b) = len(term.effects), np.transpose(term.entries)
    correlations = np.zeros((len(values), q, q))
    correlations[:, a, b] = correlations[:, b, a] = np.where(a == b, 1.0, values)
    turn = term.centred_basis @ np.linalg.inv(term.basis) * values[:, None, :q]
    covariances = turn @ correlations @ turn.mT
    sds = np.sqrt(np.abs(covariances.diagonal(axis1=1, axis2=2)))
    products = sds[:, a] * sds[:, b]
    return np.where(a == b, sds[:, a], covariances[:, a, b] / np.where(products > 0, products, np.inf))


def centred_derivatives(term: Term, values: Array) -> tuple[Array, Array]:
    """The reported parameters' gradients (v, v) in the centred ones, and the curvature between the two.

    That has the shape (v, v, v). Times a group's score, it is what centring adds to minus its Hessian.
    """
    assert term.centred_basis is not None
    centred = replace(term, basis=term.centred_basis).factor(centred_values(term, values[None]))
    first, second = _of_covariances(term, term.factor(values[None]))
    own_first, own_second = _of_covariances(term, centred)
    jacobian = np.linalg.solve(own_first, first)
    difference: Array = second - jacobian.T @ own_second @ jacobian
    return np.linalg.solve(first, own_first), difference.T @ np.linalg.inv(first).T


def _of_covariances(term: Term, factor: Factor) -> tuple[Array, Array]:
    """The first and second derivatives of the `entries` of F F', which are on the first axis."""
    (f,), (first,), (second,) = factor
    halves = first @ f.T, second @ f.T + first[:, None] @ first.mT
    slopes, bends = ((half + half.mT).T[*np.transpose(term.entries)] for half in halves)
    return slopes, bends
