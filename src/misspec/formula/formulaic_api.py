"""All that is taken from formulaic: named contrasts. It is slow to load, so only they load it."""

from typing import Any

import numpy as np
lazy from formulaic.transforms import TRANSFORMS
lazy from formulaic.transforms.contrasts import Contrasts, CustomContrasts

from misspec.core.arrays import Array

CONTRASTS = ("contr", "Treatment", "Sum", "Helmert", "Diff", "Poly")
"""The names by which a formula asks for contrasts."""


def contrasts_in(code: str) -> dict[str, Any]:
    """What those names mean, for any that the code may use."""
    return {name: TRANSFORMS[name] for name in CONTRASTS if name in code}


def contrast_coding(contrasts: Any, levels: list[Any], reduced: bool) -> tuple[list[str], Array]:
    """The suffix that names each column, such as "[T.b]", and a matrix with a row for each column."""
    if callable(contrasts):
        contrasts = contrasts()
    if not isinstance(contrasts, Contrasts):
        contrasts = CustomContrasts(contrasts)
    pattern = contrasts.get_factor_format(levels, reduced_rank=reduced)
    fields = contrasts.get_coding_column_names(levels, reduced_rank=reduced)
    matrix = contrasts.get_coding_matrix(levels, reduced_rank=reduced)
    return [pattern.format(name="", field=field) for field in fields], np.asarray(matrix, dtype=float).T
