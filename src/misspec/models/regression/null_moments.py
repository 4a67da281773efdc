"""Second moments of the scores and of g g' - H under a regression, from those that its family declares."""

import numpy as np

from misspec.core.arrays import Array
from misspec.core.products import cross_product
from misspec.core.quadratic_forms import Designs, Symmetric, copies
from misspec.core.terms import weighted
from misspec.models.families.diagnostics import NullMoments


def summed_moments(
    moments: NullMoments, x: Designs, matrices: Symmetric, counts: Array | None
) -> tuple[Array, Array, Array]:
    """With m = tr(L (g g' - H)), the sums over rows of E[m m'], E[m g'] and E[g g']."""
    pairs = {pair for both in moments.dd for pair in both}
    forms = {(j, m): copies(j, m) * matrices.forms(x, j, m) for j, m in pairs}

    def expected(left: Array, right: Array, products: Array) -> Array:
        products = weighted(products, counts)
        if len(left) == len(right) == 1:
            shared = left[0]
            return cross_product(shared, shared if right is left else right[0], products)
        return (left * products[:, None]) @ right.mT

    size, q, k = len(moments.ss[0]), len(matrices), x.slices[-1].stop
    mm, mg, gg = np.zeros((size, q, q)), np.zeros((size, q, k)), np.zeros((size, k, k))
    for (a, b), products in moments.dd.items():
        part = expected(forms[a], forms[b], products)
        mm += part if a == b else part + part.mT
    for (a, j), products in moments.ds.items():
        mg[..., x.slices[j]] += expected(forms[a], x.designs[j][None], products)
    for place, design, products in zip(x.slices, x.designs, moments.ss, strict=True):
        gg[:, place, place] = cross_product(design, design, weighted(products, counts))
    return mm, mg, gg
