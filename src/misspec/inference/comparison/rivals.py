"""Two models over one sample, whose blocks hold the columns of both."""

from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import HasGroups, HasResponse, Response
from misspec.core.model import Model
from misspec.inference.comparison.jacobian import Transform

PREFIXES = ("first:", "second:")
"""Of each model's columns in a shared block."""
CHANCE_GAIN = "(chance gain)"
"""The column, if a fit has it, of what its absorbed effects add to each row's log-likelihood by chance."""


@dataclass(frozen=True, eq=False)
class Rival:
    """One of the two fits. It holds no rows, so that it is cheap to send to workers."""

    model: Model
    theta: Array
    prefix: str
    assumed: Response | None = None
    """What the response is taken to be, if the model does not say."""
    transform: Transform | None = None
    """Set if the model's density must be turned into one of the untransformed response."""

    def own(self, block: Block) -> Block:
        """The block as this model reads it."""
        mine = {name: values for name, values in block.columns.items() if name.startswith(self.prefix)}
        return replace(block, columns={name.removeprefix(self.prefix): mine[name] for name in mine})

    def response(self, block: Block) -> Response | None:
        own = self.own(block)
        if self.assumed is None:
            return self.model.response(own) if isinstance(self.model, HasResponse) else None
        return replace(self.assumed, values=own.columns[self.assumed.column])

    def known_response(self, block: Block) -> Response:
        response = self.response(block)
        assert response is not None
        return response

    def log_jacobian(self, block: Block) -> Array:
        if self.transform is None:
            return np.zeros(len(block))
        if not isinstance(model := self.model, HasGroups):
            return _log_slopes(self.transform, self.known_response(block))
        assert isinstance(model.regression, HasResponse)
        groups = self.own(block)
        response = model.regression.response(model.rows(groups))
        assert response is not None
        return model.sum_by_group(_log_slopes(self.transform, response), groups)


def _log_slopes(transform: Transform, response: Response) -> Array:
    log_slope = transform.undo(response.values)[1]
    return log_slope if response.censoring is None else np.where(response.censoring, 0.0, log_slope)


Rivals = tuple[Rival, Rival]


def both_columns(first: Block, second: Block) -> Block:
    blocks = zip(PREFIXES, (first, second), strict=True)
    return replace(first, columns={p + name: v for p, block in blocks for name, v in block.columns.items()})


def rows_for(rivals: Rivals) -> int:
    """How many rows to evaluate both models on at once."""
    return min(rival.model.hints.block_rows for rival in rivals)


def chance_lead(rivals: Rivals, block: Block) -> Array | float:
    first, second = (block.columns.get(rival.prefix + CHANCE_GAIN, 0.0) for rival in rivals)
    return first - second


def differences_and_scores(rivals: Rivals, block: Block) -> Array:
    """Each row's log-likelihood ratio, then its scores in the first model and in the second."""
    first, second = (rival.model.evaluate(rival.theta[None], rival.own(block), 1) for rival in rivals)
    ratio = first.loglik - second.loglik - chance_lead(rivals, block)
    if any(rival.transform for rival in rivals):
        ratio += rivals[0].log_jacobian(block) - rivals[1].log_jacobian(block)
    return np.concatenate([ratio, first.scores[0], second.scores[0]])
