"""Correct inference from a wrong probability model. Each public name is loaded when it is first used."""

from misspec.version import __version__ as __version__
lazy from misspec.core.threads import threads
lazy from misspec.errors import (
    ConvergenceError,
    DataError,
    EstimationError,
    IdentificationError,
    InferenceError,
    LimitError,
    MisspecError,
    SeparationError,
    SpecificationError,
)
lazy from misspec.inference import wchi2
lazy from misspec.inference.bootstrap import Bootstrap, bootstrap
lazy from misspec.inference.comparison import compare, rank
lazy from misspec.inference.covariance.conditioning import conditioning
lazy from misspec.inference.covariance.hac import HAC
lazy from misspec.inference.effects.marginal import marginal_effects
lazy from misspec.inference.effects.predictions import predict
lazy from misspec.inference.effects.transitions import fitted_digraphs, transitions
lazy from misspec.inference.fit import Fit
lazy from misspec.inference.fitting import fit
lazy from misspec.inference.from_statsmodels import from_statsmodels
lazy from misspec.inference.hypotheses.delta import delta
lazy from misspec.inference.hypotheses.multiple import between_groups, term_tests, wald_family
lazy from misspec.inference.hypotheses.sample_size import replication_size
lazy from misspec.inference.hypotheses.score import score_test
lazy from misspec.inference.hypotheses.wald import wald
lazy from misspec.inference.influence.pulls import influence
lazy from misspec.inference.misspecification.generalized import gimt
lazy from misspec.inference.misspecification.omnibus import check
lazy from misspec.inference.repair.search import repair
lazy from misspec.inference.residuals.quantile import residuals
lazy from misspec.inference.stack import Stack, stack
lazy from misspec.inference.study import study
lazy from misspec.models.families.family import Family
lazy from misspec.models.likelihood import Likelihood, between, positive
lazy from misspec.models.sequence.digraphs import (
    covariate_feature,
    item_digraph,
    lag_digraph,
    matrix_digraph,
    same_digraph,
    varying_digraph,
)
lazy from misspec.models.sequence.specification import SequenceModel
lazy from misspec.reporting.report import report
lazy from misspec.reporting.tables import table

__all__ = [
    "HAC",
    "Bootstrap",
    "ConvergenceError",
    "DataError",
    "EstimationError",
    "Family",
    "Fit",
    "IdentificationError",
    "InferenceError",
    "Likelihood",
    "LimitError",
    "MisspecError",
    "SeparationError",
    "SequenceModel",
    "SpecificationError",
    "Stack",
    "between",
    "between_groups",
    "bootstrap",
    "check",
    "compare",
    "conditioning",
    "covariate_feature",
    "delta",
    "fit",
    "fitted_digraphs",
    "from_statsmodels",
    "gimt",
    "influence",
    "item_digraph",
    "lag_digraph",
    "marginal_effects",
    "matrix_digraph",
    "positive",
    "predict",
    "rank",
    "repair",
    "replication_size",
    "report",
    "residuals",
    "same_digraph",
    "score_test",
    "stack",
    "study",
    "table",
    "term_tests",
    "threads",
    "transitions",
    "varying_digraph",
    "wald",
    "wald_family",
    "wchi2",
]
