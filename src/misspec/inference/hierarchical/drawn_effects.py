"""One draw of each group's effects from their posterior, which is taken to be normal.

If the model is right, the rows and that draw have the law of the rows and the true effects (Waagepetersen
2006). The posterior means do not, as they are shrunk.
"""

from collections.abc import Iterator

import numpy as np
lazy from scipy import stats

from misspec.core.arrays import Array
from misspec.inference.calibration import NORMAL_EFFECTS_LEVEL
from misspec.inference.estimates import Fitted
from misspec.inference.hierarchical.group_effects import (
    integrated_model,
    on_outer_effects,
    parents_of,
    posteriors,
)

FEWEST_GROUPS = 20
"""The test of normality needs so many."""


def drawn_effects(fit: Fitted, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
    """For each level from the outermost, its groups' codes and their effects, as in `Posteriors`."""
    levels = integrated_model(fit).structure.levels
    effects, hierarchy = np.zeros((1, len(levels))), posteriors(fit.estimate)
    for level, (found, parents) in enumerate(zip(hierarchy, parents_of(fit.estimate), strict=True)):
        effects = _drawn(found.means, found.covariances, effects[parents], levels < level, rng)
        yield found.codes, effects


def _drawn(
    means: Array, covariances: Array, known: Array, is_known: Array, rng: np.random.Generator
) -> Array:
    """From each normal law, given some of its entries."""
    values, vectors = np.linalg.eigh(covariances)
    normals = np.vecmat(rng.standard_normal(means.shape), vectors)  # so that the vectors' signs do not matter
    drawn = means + np.matvec(vectors, np.sqrt(np.maximum(values, 0)) * normals)
    return drawn + np.matvec(on_outer_effects(covariances, is_known), known - drawn)


def normality_remarks(fit: Fitted) -> Iterator[str]:
    """By D'Agostino and Pearson's test of skewness and kurtosis."""
    structure = integrated_model(fit).structure
    for level, (codes, effects) in enumerate(drawn_effects(fit, np.random.default_rng(0))):
        for name, own, values in zip(
            structure.effects, structure.levels, structure.basis @ effects.T, strict=True
        ):
            if own != level or len(codes) < FEWEST_GROUPS or not values.any():
                continue
            if stats.normaltest(values).pvalue * len(structure.effects) < NORMAL_EFFECTS_LEVEL:
                yield (
                    f"The effects {name} do not look normal: their skewness is {stats.skew(values):.1f} and "
                    f"their excess kurtosis {stats.kurtosis(values):.1f}. Look for a missing term that "
                    "describes whole groups."
                )
