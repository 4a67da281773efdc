"""Correct inference from a wrong probability model.

The public names are loaded when first used, so importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "errors": (
        "ConvergenceError DataError EstimationError IdentificationError InferenceError LimitError "
        "MisspecError SeparationError SpecificationError"
    ),
    "data.threads": "threads",
    "models.families.family": "Family",
    "models.likelihood": "Likelihood",
    "models.parameters": "between positive",
    "models.sequence": "SequenceModel item_digraph lag_digraph matrix_digraph same_digraph varying_digraph",
    "inference.transitions": "fitted_digraphs transitions",
    "inference.fitting": "fit",
    "inference.fit": "Fit",
    "inference.hac": "HAC",
    "inference.stack": "Stack stack",
    "inference.wald": "wald",
    "inference.hypotheses": "between_groups wald_family",
    "inference.score": "score_test",
    "inference.delta": "delta",
    "inference.planning": "replication_size",
    "inference.conditioning": "conditioning",
    "inference.bootstrap": "bootstrap",
    "inference.misspecification": "check gimt",
    "inference.selection": "compare rank",
    "inference.study": "study",
    "inference.effects": "marginal_effects predict",
    "inference.adapters": "from_statsmodels",
    "reporting.report": "report",
    "reporting.tables": "table",
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names.split()}

__all__ = sorted([*_HOME_OF, "wchi2"])

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "wchi2":
            return importlib.import_module("misspec.inference.wchi2")
        if name not in _HOME_OF:
            raise AttributeError(f"module 'misspec' has no attribute {name!r}")
        return getattr(importlib.import_module(f"misspec.{_HOME_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
