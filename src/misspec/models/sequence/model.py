"""The digraph model on the common interface. One row of a block is one sequence."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import Reduced, Response
from misspec.core.model import Model, SolverHints
from misspec.core.sample import Sample
from misspec.core.terms import DenseTerms, weighted_sum
from misspec.core.tolerances import LEAST_TERM_WEIGHT, NO_STEP_VARIANCE
from misspec.errors import DataError, IdentificationError, SeparationError, listing, spelt
from misspec.models.sequence import choices
from misspec.models.sequence.adjacency import Adjacency, Shared
from misspec.models.sequence.lengths import LengthLaw
from misspec.models.sequence.memory import ABSENT, Design, Walk, held_for_walking
from misspec.models.sequence.pooled import PooledTerms, pooled_derivatives
from misspec.models.sequence.states import CODE, Labels, lengths_of
from misspec.models.sequence.steps import MOST_KEPT_CELLS
from misspec.models.sequence.symmetric import places

MOST_MARKOV_CELLS = 2**23
"""The limit on a table of V after each state. Past it, even a Markov chain is walked step by step."""
PILOT_STEPS = 2000
"""How many steps of the sequences are enough for the start of the search."""
IDENTIFYING_STEPS = 500
"""How many steps to try first, to see that the estimate is unique."""
OTHER_MUS = (-0.5, 0.5, 0.9)
"""Where else to start an estimated mu, in which the likelihood can have several maxima."""
LONGEST_MU_STEP = 0.3
"""The furthest that mu moves in one step of the search."""


@dataclass(frozen=True, eq=False, repr=False)
class DigraphModel(Model):
    """Reads the block column "y" of state codes, padded with -1, and those that its design names.

    theta holds the coefficients of the terms, then the length's parameter and mu where there are any.
    """

    states: Labels
    term_names: tuple[str, ...]
    design: Design
    length: LengthLaw | None
    mean_length: float

    observations = "sequences"
    cannot_simulate = None
    simulates_rows_alone = True

    @property
    def description(self) -> str:
        design = self.design
        memory = "mu estimated" if design.mu is None else f"mu = {design.mu:g}"
        settings = [f"{design.n_states:,} states", "own memory update" if design.update else memory]
        if design.no_repeats:
            settings.append("no repeats")
        settings.append(self.length.description if self.length else "lengths as given")
        return f"sequence: {' + '.join(self.term_names) or 'no terms'} ({', '.join(settings)})"

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        length = [self.length.parameter] if self.length else []
        mu = ["mu"] if self.design.mu is None else []
        return (*self.term_names, *length, *mu)

    @functools.cached_property
    def basis(self) -> Array:
        scales = [term.scale for term in self.design.terms]
        return np.diag(self._laid_out(1 / np.array(scales), 1.0, 1.0))

    @functools.cached_property
    def bounds(self) -> tuple[Array, Array]:
        upper = self.length.upper if self.length else np.inf
        return self._laid_out(-np.inf, 0.0, -np.inf), self._laid_out(np.inf, upper, np.inf)

    @functools.cached_property
    def hints(self) -> SolverHints:
        estimates_mu = self.design.mu is None
        advice = "Fix mu at a number, or remove a digraph." if estimates_mu else ""
        return SolverHints(
            rows_for=self._rows_for,
            batch_size=self._batch_size,
            step_limits=self._laid_out(np.inf, np.inf, LONGEST_MU_STEP) if estimates_mu else None,
            row_work=max(self.mean_length, 1.0),
            pilot_rows=self._rows_with(PILOT_STEPS) if self._markov_table is None else None,
            other_starts=self._other_starts,
            advice=dict.fromkeys(("non-finite", "convergence", "no maximum"), advice),
        )

    def _laid_out(self, terms: Array | float, length: float, mu: float) -> Array:
        rest = [length] if self.length else []
        if self.design.mu is None:
            rest.append(mu)
        return np.concatenate([np.broadcast_to(terms, self.design.n_terms), rest])

    @functools.cached_property
    def _of_order(self) -> Array:
        """The entries of theta that govern which state comes next."""
        return np.flatnonzero(self._laid_out(1, 0, 1))

    @functools.cached_property
    def _markov_table(self) -> Array | None:
        is_small = self._cells * self.design.n_states <= MOST_MARKOV_CELLS
        usable = self.design.is_markov and is_small and self.design.n_terms
        return choices.markov_values(self.design) if usable else None

    @property
    def _cells(self) -> int:
        return len(self.names) * self.design.n_states

    def _rows_for(self, batch: int) -> int:
        k = len(self.names)
        if self._markov_table is None:
            return self.walk_rows(batch)
        return max(2**21 // (batch * int(self.design.n_states + k * (k + self.mean_length))), 2)

    def walk_rows(self, batch: int) -> int:
        """How many sequences to walk together: few enough to keep their V, but enough to make steps quick."""
        per_step = batch * max(self._cells, len(self.names) ** 2)
        return max(int(MOST_KEPT_CELLS / (per_step * np.clip(self.mean_length, 1, 64))), 32 // batch, 2)

    def _batch_size(self, n_rows: int) -> int:
        if self._markov_table is None:
            return int(np.clip(2**12 // self._cells, 1, 32))
        return int(np.clip(2**20 // max(self._markov_table.size, n_rows * self.mean_length), 1, 150))

    def _rows_with(self, steps: int) -> int:
        return int(steps / max(self.mean_length, 0.1)) + 1

    def start(self, sample: Sample) -> Array:
        def lengths(block: Block) -> Array:
            each = [lengths_of(block.columns["y"]), self.open_states(block), np.ones(len(block))]
            return weighted_sum(np.stack(each)[None], block.multiplier)[0]

        steps, most, count = sample.total(lengths, 2**16)
        if not steps:
            raise DataError("All the sequences are empty, so there is nothing to fit.")
        few = sample.thinned(self._rows_with(IDENTIFYING_STEPS))
        if self._unidentified(few) and (terms := self._unidentified(sample)):
            raise self._not_unique(terms)
        length = self.length.start(steps / count, most / count) if self.length else 0.0
        return self._laid_out(0.0, length, 0.0)

    def _other_starts(self, start: Array, sample: Sample) -> list[Array]:
        return [np.append(start[:-1], mu) for mu in OTHER_MUS] if self.design.mu is None else []

    def _unidentified(self, sample: Sample) -> list[str]:
        """The terms with a combination that never favours one open state over another.

        The Hessian is singular in those directions everywhere, so it is enough to look at zero.
        """
        design = self.design if self.design.mu is not None else replace(self.design, mu=OTHER_MUS[1])

        def information(block: Block) -> tuple[Array, int]:
            hessian = pooled_derivatives(design, np.zeros(design.n_terms), block)[2]
            return hessian, lengths_of(block.columns["y"]).sum()

        if not design.n_terms:
            return []
        hessian, steps = sample.total(information, self.walk_rows(1))
        if not np.isfinite(hessian).all():
            raise DataError(
                "The memory overflows or is not a number along these sequences. Keep mu between -1 and 1, or "
                "check the update function, also on a memory of zeros."
            )
        values, vectors = np.linalg.eigh(hessian)
        involved = np.abs(vectors[:, values <= NO_STEP_VARIANCE * max(steps, values[-1])]) > LEAST_TERM_WEIGHT
        return [name for name, row in zip(self.term_names, involved, strict=True) if row.any()]

    def _not_unique(self, terms: list[str]) -> IdentificationError:
        subject = self._titled(terms) if len(terms) == 1 else f"a combination of {self._titled(terms)}"
        return IdentificationError(
            f"The estimate is not unique (Theorem 3 fails), because {subject} never favours one possible "
            "next state over another in these sequences. That happens to a digraph with no edge out of a "
            f"visited state, to self-loops under {spelt('no_repeats')}, and to terms that add up to another "
            f"or to a constant. Remove {'it' if len(terms) == 1 else 'one of them'}."
        )

    def _titled(self, names: list[str]) -> str:
        digraphs = self.term_names[: len(self.design.digraphs)]
        return listing(f"the {'digraph' if name in digraphs else 'feature'} {name!r}" for name in names)

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> DenseTerms:
        def each() -> DenseTerms:
            derivatives = self._derivatives(theta, block, min(order, 2))
            return DenseTerms(tuple(derivatives), functools.partial(self._third, theta, block))

        is_plain = len(theta) == 1 and not block.draws and block.multiplier is None
        if order == 2 and is_plain and self.design.mu is not None and self._markov_table is None:
            return PooledTerms(functools.partial(self._pooled, theta[0], block), each)
        return each()

    def _pooled(self, theta: Array, block: Block) -> list[Array]:
        found = pooled_derivatives(self.design, theta, block)
        if self.length is not None:
            own = self.length.derivatives(
                theta[None, -1:], lengths_of(block.columns["y"]), self.open_states(block)
            )
            found[0] += own[0][0]
            found[1][-1], found[2][-1, -1] = own[1].sum(), own[2].sum()
        return found

    def _third(self, theta: Array, block: Block, weights: Array | None) -> Array:
        k = len(self.names)

        def of_part(part: Block) -> Array:
            each = self._derivatives(theta, part, 3)[3]
            own = None if weights is None else weights[..., part.rows]
            return weighted_sum(each.reshape(len(each), k**3, -1), own).reshape(-1, k, k, k)

        numbered = replace(block, rows=np.arange(len(block)))
        return sum(map(of_part, numbered.split(max(2**22 // (len(theta) * k**3), 1))), np.zeros(1))

    def _derivatives(self, theta: Array, block: Block, order: int) -> list[Array]:
        """Each sequence's log-likelihood and derivatives, with the sequence on the last axis."""
        y, k = block.column("y"), theta.shape[1]
        if self._markov_table is None:
            found = choices.walked_derivatives(self.design, theta[:, self._of_order], block, order)
        else:
            found = choices.markov_derivatives(
                self.design, self._markov_table, theta[:, self._of_order], y, order
            )
        apart = None
        if self.length is not None:
            apart, lengths = self.design.n_terms, lengths_of(y)
            own = self.length.derivatives(theta[:, apart, None], lengths, self.open_states(block))
            found[0] += own[0][:, None]
            for degree in range(1, order + 1):
                pair = np.stack([own[degree], np.zeros_like(own[degree])], axis=1)
                found[degree] = np.concatenate([found[degree], pair], axis=1)
        return [found[0][:, 0], *(found[j].take(places(k, j, apart), axis=1) for j in range(1, order + 1))]

    def open_states(self, block: Block) -> Array:
        """How many states each sequence has."""
        absent = block.columns[ABSENT].sum(axis=1) if ABSENT in block.columns else np.zeros(len(block), int)
        return self.design.n_states - absent

    def next_states(
        self, theta: Array, block: Block, lengths: Array, y: Array
    ) -> Iterator[tuple[int, Array, Array]]:
        """Each step in turn, with the lines of `y` that reach it and their chances of each state.

        The lines of `y` are the block's rows, perhaps several times over. The caller may fill them in.
        """
        held, running, columns = held_for_walking(self.design, block, lengths)
        coefficients, mu = choices.split_mu(self.design, theta[None, self._of_order])
        walk = Walk(self.design, columns, len(held), float(mu[0]))
        for t, n in enumerate(running):
            walk.reach(n, y[held[:n], t - 1] if t else None)
            chances = coefficients[0] @ walk.values + (0.0 if walk.barred is None else walk.barred)
            choices.softmax_in_place(chances)
            yield t, held[:n], chances

    def transition_counts(self, theta: Array, sample: Sample) -> Array:
        size = len(self.states)

        def counts(block: Block) -> Array:
            y, weights = block.columns["y"], block.row_weights
            observed, predicted, possible = sums = np.zeros((3, size + 1, size))
            for t, lines, chances in self.next_states(theta, block, lengths_of(y), y):
                sources = y[lines, t - 1] if t else np.full(len(lines), size)
                np.add.at(observed, (sources, y[lines, t]), weights[lines])
                np.add.at(predicted, sources, chances * weights[lines, None])
                np.add.at(possible, sources, (chances > 0) * weights[lines, None])
            return sums

        return sample.total(counts, max(self.walk_rows(1), 512))

    def mean_digraphs(self, sample: Sample) -> Iterator[tuple[str, Array, bool]]:
        states = np.arange(len(self.states))

        def summed(digraph: Adjacency, block: Block) -> Array:
            weights = block.row_weights
            edges = (digraph.leaving(np.full(len(block), s), block.columns) for s in states)
            return np.array([weights @ each for each in edges])

        for name, digraph in zip(self.names, self.design.digraphs, strict=False):
            if isinstance(digraph, Shared):
                yield name, digraph.leaving(states, {}), False
            else:
                yield name, sample.total(functools.partial(summed, digraph), 1024) / sample.nobs, True

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        """Without a law for the length, each sequence keeps its own."""
        lengths = np.tile(lengths_of(block.columns["y"]), (size, 1))
        if self.length is not None:
            most = np.tile(self.open_states(block), size)
            lengths = self.length.draw(theta[self.design.n_terms], most, rng).reshape(size, -1)
        y = np.full((*lengths.shape, lengths.max()), -1, dtype=CODE)
        for part in replace(block, rows=np.arange(len(block))).split(2 * self.walk_rows(size)):
            own = y[:, part.rows].reshape(size * len(part), -1)
            for t, lines, chances in self.next_states(theta, part, lengths[:, part.rows].ravel(), own):
                ends = chances.cumsum(axis=1)
                own[lines, t] = (ends > rng.random((len(lines), 1)) * ends[:, -1:]).argmax(axis=1)
            y[:, part.rows] = own.reshape(size, len(part), -1)
        return {"y": y}

    def response(self, block: Block) -> Response:
        given = "" if self.length else "their lengths"
        return Response("the sequences", block.columns["y"], True, ("(sequence)",), given=given)

    @property
    def fixed(self) -> Mapping[str, float]:
        return {} if self.design.mu is None or self.design.update else {"mu": self.design.mu}

    def reduced(self, theta: Array, moving: Mapping[str, float]) -> Reduced | None:
        """No model is left at any limit, so say which part of this one is at fault."""
        if "mu" in moving and self.design.mu is None:
            raise SeparationError(
                "No estimate exists: the likelihood keeps rising as mu runs off. Fix mu at a number."
            )
        if self.length is not None and self.length.parameter in moving:
            raise SeparationError(
                f"No estimate of {self.length.parameter} exists, because every sequence visits all its "
                f"states. Set {spelt('length', None)}."
            )
        names = list(moving)
        how = listing(f"{self._titled([n])} {'rises' if moving[n] > 0 else 'falls'}" for n in names)
        why = "Together they never rank another state above the one that came next"
        if len(names) == 1:
            why = (
                f"The state that came next always had the {'most' if moving[names[0]] > 0 else 'least'} of it"
            )
        advice = ""
        if not self.design.no_repeats:
            advice = f"; if states are never repeated, set {spelt('no_repeats', True)}"
        raise SeparationError(
            f"No estimate exists: the likelihood keeps rising as the weight of {how} without limit. {why}. "
            f"Remove {'it' if len(names) == 1 else 'one of them'} or pool more sequences{advice}."
        )

    def remarks(self, hessian: Array, nobs: int) -> tuple[str, ...]:
        inverse_basis = 1 / np.diag(self.basis)
        least = np.linalg.eigvalsh(hessian * np.outer(inverse_basis, inverse_basis) / nobs)[0]
        if self.design.mu is None:
            return (
                "Theorem 3 does not cover an estimated mu. This is a strict local maximum (the least "
                f"eigenvalue of A is {least:.3g}), and the best found from {len(OTHER_MUS) + 1} values of "
                "mu.",
            )
        return (f"The maximum exists, and is unique by Theorem 3: the least eigenvalue of A is {least:.3g}.",)
