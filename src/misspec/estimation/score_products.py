"""The meat of a sandwich: the sum over units of the outer products of their scores."""

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import has_cancelled
from misspec.core.model import Model
from misspec.core.products import gram
from misspec.core.sample import Sample
from misspec.core.units import Units, total_over_deviations
from misspec.estimation.sums import score_weights, total_terms


def sandwiches(model: Model, sample: Sample, theta: Array, bread: Array, meat: Array) -> Array:
    """bread @ meat @ bread' for a batch, where `meat` is `score_products`, summed anew if that cancels."""
    matrices = bread @ meat @ bread.mT
    return score_products(model, sample, theta, bread) if has_cancelled(matrices, bread, meat) else matrices


def score_products(model: Model, sample: Sample, theta: Array, turn: Array | None = None) -> Array:
    """The sum over units of g g', for a batch of parameters: shape (R, k, k). `turn` multiplies each g.

    In a survey, it is the design's covariance of the total score.
    """
    if not sample.sampling.clusters and turn is None:
        return total_terms(
            model, sample, theta, lambda terms, block: terms.outer(score_weights(block)), order=1
        )

    def scores(block: Block, units: Units) -> tuple[Array]:
        sums = units.sum(model.evaluate(theta, block, 1).scores)
        return (sums if turn is None else turn @ sums,)

    return total_over_deviations(sample, scores, gram, model.hints.rows_for(len(theta)))
