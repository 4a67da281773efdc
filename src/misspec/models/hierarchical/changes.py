"""The random slopes that a model with random effects proposes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from misspec.core.blocks import Block
from misspec.core.tolerances import SAME_ENCODING
from misspec.formula import editing
from misspec.formula.random_terms import with_random_slope
from misspec.models.call import Call, Change
from misspec.models.hierarchical.groups import LEVELS
from misspec.models.hierarchical.structure import Structure
from misspec.models.regression.model import Regression

MOST_SLOPES = 6
"""Each is refitted, so only the formula's first terms are tried."""


def slope_changes(regression: Regression, structure: Structure, call: Call, rows: Block) -> Iterator[Change]:
    """For each level, the terms of one column that vary within its groups."""
    design, basis = regression.encoder.designs[0], regression.encoder.standardisers[0].basis
    x, terms = np.linalg.solve(basis.T, regression.designs(rows)[0]), [each.term for each in design.recipes]
    for level, group in {term.level: term.group for term in structure.terms}.items():
        present = {name for term in structure.terms if term.level == level for name in term.effects}
        _, first, codes = np.unique(rows.columns[LEVELS][:, level], return_index=True, return_inverse=True)
        varies = np.abs(x - x[:, first[codes]]).max(axis=1) > SAME_ENCODING * np.ptp(x, axis=1)
        chosen = [
            editing.written(term[0])
            for term, name, is_varying in zip(terms, design.names, varies, strict=True)
            if len(term) == 1 and terms.count(term) == 1 and is_varying and name not in present
        ]
        for text in chosen[:MOST_SLOPES]:
            changed = replace(call, formula=with_random_slope(call.formula, text, group))
            yield Change(
                f"an effect of {text} that differs by {group}", f"a random slope for {text}", changed
            )
