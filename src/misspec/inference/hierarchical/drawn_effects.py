"""One draw of each group's effects from their posterior, which is taken to be normal.

If the model is right, the rows and that draw have the law of the rows and the true effects (Waagepetersen
2006). The posterior means do not, as they are shrunk.
"""

from collections.abc import Iterator

import numpy as np
lazy from scipy import stats

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasGroups
from misspec.core.sample import GROUP_CODE
from misspec.inference.calibration import NORMAL_EFFECTS_LEVEL
from misspec.inference.estimates import Fitted
from misspec.inference.hierarchical.group_effects import integrated_model, posteriors
from misspec.models.hierarchical.groups import LEVELS

FEWEST_GROUPS = 20
"""The test of normality needs so many."""


def drawn_effects(fit: Fitted, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
    """For each level from the outermost, its groups' codes and their effects, as in `Posteriors`."""
    model = integrated_model(fit)

    def of_innermost(groups: Block) -> list[Array]:
        if not isinstance(model, HasGroups):
            return [groups.columns[GROUP_CODE][:, None]]
        codes = model.rows(groups).columns[LEVELS]
        return [codes[np.unique(codes[:, -1], return_index=True)[1]]]

    codes = np.concatenate(fit.estimate.sample.total(of_innermost, model.hints.block_rows))
    levels = model.structure.levels
    effects, places = np.zeros((1, len(levels))), np.zeros(len(codes), dtype=int)
    for level, found in enumerate(posteriors(fit.estimate)):
        own, parents = np.searchsorted(found.codes, codes[:, level]), np.empty(len(found.codes), dtype=int)
        parents[own] = places
        effects, places = _drawn(found.means, found.covariances, effects[parents], levels < level, rng), own
        yield found.codes, effects


def _drawn(
    means: Array, covariances: Array, known: Array, is_known: Array, rng: np.random.Generator
) -> Array:
    """From each normal law, given some of its entries."""
    values, vectors = np.linalg.eigh(covariances)
    normals = np.vecmat(rng.standard_normal(means.shape), vectors)  # so that the vectors' signs do not matter
    drawn = means + np.matvec(vectors, np.sqrt(np.maximum(values, 0)) * normals)
    if not is_known.any():
        return drawn
    cross = covariances[:, :, is_known]
    return drawn + np.matvec(cross @ np.linalg.pinv(cross[:, is_known]), (known - drawn)[:, is_known])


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
