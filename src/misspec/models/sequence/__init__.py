"""Golden's (1995) digraph model of categorical sequences."""

from misspec.models.sequence.digraphs import (
    item_digraph,
    lag_digraph,
    matrix_digraph,
    same_digraph,
    varying_digraph,
)
from misspec.models.sequence.specification import SequenceModel

__all__ = [
    "SequenceModel",
    "item_digraph",
    "lag_digraph",
    "matrix_digraph",
    "same_digraph",
    "varying_digraph",
]
