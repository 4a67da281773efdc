"""`SequenceModel`: Golden's (1995) digraph model of categorical sequences, as the user states it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from misspec.core.arrays import Array, Seed
from misspec.core.blocks import Block
from misspec.errors import DataError, LimitError, SpecificationError, require_choice, spelt
from misspec.formula.subset import with_condition
from misspec.io.complete_rows import NUMBER_ROLES
from misspec.io.data import as_table
from misspec.io.rows import SamplingColumns, select_rows
from misspec.io.table import Notes, as_column
from misspec.models.sequence.digraphs import PerSequence, as_adjacency, as_feature, state_values
from misspec.models.sequence.edges import finite_numbers
from misspec.models.sequence.lengths import Binomial, LengthLaw, Poisson, TruncatedPoisson
from misspec.models.sequence.memory import ABSENT, Design, Update, batched_update
from misspec.models.sequence.model import DigraphModel
from misspec.models.sequence.reading import Layout, read_sequences
from misspec.models.sequence.sequences import MOST_PADDED_CELLS, Sequences
from misspec.models.sequence.states import CODE, as_states, lengths_of, quoted
from misspec.models.specification import Bound

USUAL_MU = 0.5
"""The default decay of the memory."""
MOST_TERMS = 200
"""The limit on the digraphs of a model, and on each kind of feature."""
MOST_PROBABILITIES = 10**8
"""The limit on the cells of a table of probabilities."""


class SequenceModel:
    """The next state is a softmax of weighted digraphs applied to a decaying memory of the past states.

    Parameters
    ----------
    states
        The labels, in order. For a table with study rows, the serial positions, such as `range(1, 25)`.
    digraphs
        By name: (from, to) or (from, to, weight) edges, a table with those columns, a table labelled with
        the source on its rows, a networkx graph, or what `lag_digraph` and its kin return.
    mu
        How much of the memory survives each step, or "estimate". With 0 only the last state matters.
    update
        In place of `mu`, `update(x, y)` gives the new memory from the one-hot state and the old memory.
    start
        The memory before the first step: None for zeros, a state, "uniform", or a dict of weights.
    length
        The law of the length: "poisson", "binomial" (with `no_repeats`), or None to take lengths as given.
    no_repeats
        Whether a state that has been visited cannot come again.
    features, first_step
        By name, what favours a state at every step, or only at the first: a list of states, a dict from
        states to numbers, a column of the study rows, or a `covariate_feature`.
    unknown, repeats
        Whether to "refuse" or "drop" steps that are not states, and repeats under `no_repeats`.
    sequence, state, order
        A table's columns: those that tell sequences apart, the state, and the number that orders the steps.
        They default to "sequence", "state" and "position", or with a "trial_type" column to psifr's names.
        For a wide table, with a row for each sequence, `state` lists the columns of its steps in order.

    Notes
    -----
    The paper counts the start vector as a step and gives that count the Poisson law, which then does not sum
    to one. Here the law is that of the steps themselves, so a sequence may be empty.

    A table of edges may call its columns `source` and `target`, and a labelled matrix whose index is named
    "to" has the targets on its rows. An undirected edge goes both ways. A bare matrix is refused, as its
    direction is not known. Without a column for the order, each sequence's rows must be together and in
    order. In a wide table a sequence ends at its last value, and an earlier blank is a step that is not a
    state. Simulations keep covariates as observed, and past a sequence's end its last value stands.

    Work grows with steps times states, except with `mu=0`, repeats allowed and shared digraphs. The limits
    are:

    - 30,000 states, or 2,000 in `transitions` and `fitted_digraphs`;
    - 200 each of digraphs, features and first-step features;
    - 200 million for the sequences times the longest length;
    - 100 million weights in digraphs that differ by sequence, and as many values from `probabilities`.

    Examples
    --------
    >>> import misspec as ms
    >>> model = ms.SequenceModel("abc", {"next": [("a", "b"), ("b", "c")]}, mu=0)
    >>> ms.fit(model, ["abc", "acb", "ab", "bca", "cab", "abca"]).params.round(2).to_dict()
    {'next': 2.64, 'lambda': 3.0}

    References
    ----------
    Golden, R. M. (1995). Making correct statistical inferences using a wrong probability model.
    Journal of Mathematical Psychology, 39, 3-20.
    """

    def __init__(
        self,
        states: Iterable[Any],
        digraphs: Mapping[str, Any] | None = None,
        *,
        mu: float | Literal["estimate"] = USUAL_MU,
        update: Callable[[Any, Any], Any] | None = None,
        start: Any = None,
        length: Literal["poisson", "binomial"] | None = "poisson",
        no_repeats: bool = False,
        features: Mapping[str, Any] | None = None,
        first_step: Mapping[str, Any] | None = None,
        unknown: Literal["refuse", "drop"] = "refuse",
        repeats: Literal["refuse", "drop"] = "refuse",
        sequence: str | Sequence[str] = (),
        state: str | Sequence[str] | None = None,
        order: str | None = None,
    ) -> None:
        self._states = known = as_states(states)
        self._terms = [
            _named("digraphs", digraphs, lambda source, name: as_adjacency(source, known, name)),
            _named("features", features, lambda source, name: as_feature(source, known, name)),
            _named("first_step", first_step, lambda source, name: as_feature(source, known, name)),
        ]
        self._length = _length_law(length, no_repeats)
        require_choice("choice for unknown", unknown, ("refuse", "drop"))
        require_choice("choice for repeats", repeats, ("refuse", "drop"))
        self._drops = unknown == "drop", repeats == "drop"
        if repeats == "drop" and not no_repeats:
            raise SpecificationError(
                f"{spelt('repeats', 'drop')} applies only with {spelt('no_repeats', True)}. "
                "Set both or neither."
            )
        self._layout = Layout.of(sequence, state, order)
        own_update = None if update is None else batched_update(update, len(known))
        decay = _decay(mu, update is not None, bool(self._terms[0]))
        self._design = Design(len(known), (), (), (), self._start(start), decay, own_update, no_repeats, ())
        self._unbound = DigraphModel(
            known, tuple(n for terms in self._terms for n in terms), self._design, self._length, 0.0
        )
        _check_names(self.names)

    @property
    def states(self) -> tuple[Any, ...]:
        return self._states.labels

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters: each digraph and feature, then those of the length and the memory."""
        return self._unbound.names

    def __repr__(self) -> str:
        return f"<SequenceModel of {self._unbound.description.removeprefix('sequence: ')}>"

    def _start(self, start: Any) -> Array:
        size = len(self._states)
        if start is None:
            return np.zeros(size)
        if isinstance(start, str) and start == "uniform" and start not in self.states:
            return np.full(size, 1 / size)
        return state_values(start, self._states, "start")

    def bind(self, data: Any, sampling: SamplingColumns) -> Bound:
        sequences = read_sequences(data, self._states, self._layout)
        model, block, notes = self._joined(sequences)
        visits = np.bincount(sequences.codes + 1, minlength=len(self._states) + 1)[1:]
        if unvisited := [state for state, count in zip(self.states, visits, strict=True) if not count]:
            notes += (f"No sequence visits {quoted(unvisited)}. The model still gives each a chance.",)
        sampling = with_condition(sampling, () if sequences.table is None else sequences.table.names)
        roles = {role: _per_sequence(sequences, role, source) for role, source in sampling.roles().items()}
        named = {source: roles[role] for role, source in sampling.roles().items() if isinstance(source, str)}
        given = {role: s if isinstance(s, str) else roles[role] for role, s in sampling.roles().items()}
        if condition := sampling.condition:
            named |= {
                name: sequences.constant(name, name in condition.as_labels) for name in condition.variables
            }
            given["subset"] = condition
        if "cluster 2" in given:
            given["cluster"] = [given["cluster"], given.pop("cluster 2")]
        if "by 2" in given:
            given["by"] = [given.pop(role) for role in roles if role.startswith("by")]
        table = replace(as_table({"(sequence)": block.rows, **named}), index=sequences.index)
        rows = select_rows(table, ["(sequence)"], SamplingColumns(**given))
        kept = block if len(rows.positions) == len(block) else block.take(rows.positions)
        dropped = (note.replace(" row", " sequence", 1) for note in rows.notes)
        return Bound(model, rows.with_columns(kept.columns), (*notes, *dropped), rows.groups)

    def _update(self, params: Any) -> Update | None:
        """The memory's rule as it is at present, or as it was if `params` is a fit that used it."""
        if self._design.update is None:
            return None
        function = self._design.update.frozen.original
        model = getattr(getattr(params, "estimate", None), "model", None)
        fitted = model.design.update if isinstance(model, DigraphModel) else None
        if fitted is not None and fitted.frozen.original is function:
            return fitted
        return batched_update(function, len(self._states))

    def _joined(self, sequences: Sequences, params: Any = None) -> tuple[DigraphModel, Block, Notes]:
        y, sequences = sequences.padded(self._design.no_repeats, *self._drops)
        columns: dict[str, Array] = {}

        def joined(name: str, term: Any) -> Any:
            if isinstance(term, PerSequence):
                term, columns[f"term {name}"] = term.join(sequences, f"term {name}")
            return term

        digraphs, features, first_step = (
            tuple(joined(*pair) for pair in kind.items()) for kind in self._terms
        )
        if sequences.study is not None and len(sequences.study.rows) < len(sequences) * len(self._states):
            columns[ABSENT] = sequences.by_state(np.zeros(len(sequences.study.rows), dtype=bool), True)
        design = replace(
            self._design, digraphs=digraphs, features=features, first_step=first_step, columns=tuple(columns)
        )
        design = replace(design, update=self._update(params))
        model = replace(self._unbound, design=design, mean_length=float(lengths_of(y).mean()))
        return model, Block({"y": y, **columns}, np.arange(len(y))), sequences.notes

    def simulate(
        self, params: Any, like: Any, *, length: int | None = None, rng: Seed = 0
    ) -> list[list[Any]]:
        """Draw sequences, as lists of states.

        Parameters
        ----------
        params
            A fit, or a value for each of `names`.
        like
            How many sequences to draw, or data, to draw one for each sequence there with its own digraphs.
        length
            If the model has no law for it, the length of every sequence. By default it is as in the data.
        """
        is_count = isinstance(like, Integral)
        if is_count and not 0 < like <= MOST_PADDED_CELLS // 100:
            raise LimitError(f"Ask for between 1 and {MOST_PADDED_CELLS // 100:,} sequences, not {like:,}.")
        if self._length is None and is_count and length is None:
            raise SpecificationError("The model has no law for the length. Pass length=, or data to imitate.")
        if self._length is not None and length is not None:
            raise SpecificationError(
                "This model draws its own lengths. Build it with length=None to fix them."
            )
        model, block, _ = self._joined(
            read_sequences([[]] * like if is_count else like, self._states, self._layout), params
        )
        theta = self._theta(params, model)
        typical = theta[model.design.n_terms] if self._length else length or 0
        if typical * len(block) > MOST_PADDED_CELLS:
            raise LimitError(f"That is more than the limit of {MOST_PADDED_CELLS:,} steps. Draw fewer.")
        if length is not None:
            most = model.open_states(block).min() if self._design.no_repeats else np.inf
            if not isinstance(length, Integral) or not 0 <= length <= most:
                raise SpecificationError(f"length must be a whole number from 0 to {most}, not {length!r}.")
            block = replace(block, columns={**block.columns, "y": np.zeros((len(block), length), CODE)})
        y = model.simulate(theta, block, np.random.default_rng(rng), 1)["y"][0]
        return [[self.states[code] for code in row if code >= 0] for row in y.tolist()]

    def probabilities(self, params: Any, data: Any) -> pd.DataFrame:
        """The chance of each state at each step, given the steps before it and that the sequence goes on.

        Steps count from 1, and include the one after the last if any state is still open.
        """
        sequences = read_sequences(data, self._states, self._layout)
        model, block, _ = self._joined(sequences, params)
        theta, lengths = self._theta(params, model), lengths_of(block.columns["y"]) + 1
        if self._design.no_repeats:
            lengths = np.minimum(lengths, model.open_states(block))
        if lengths.sum() * len(self._states) > MOST_PROBABILITIES:
            raise LimitError(
                f"That would be {lengths.sum() * len(self._states):,} probabilities, and the limit is "
                f"{MOST_PROBABILITIES:,}. Pass fewer sequences at a time."
            )
        starts, chances = lengths.cumsum() - lengths, np.empty((lengths.sum(), len(self._states)))
        for part in block.split(model.walk_rows(1)):
            for t, lines, found in model.next_states(theta, part, lengths[part.rows], part.columns["y"]):
                chances[starts[part.rows[lines]] + t] = found
        keys = sequences.index.repeat(lengths)
        levels = [keys.get_level_values(level) for level in range(keys.nlevels)]
        steps = np.arange(len(chances)) - starts.repeat(lengths) + 1
        index = pd.MultiIndex.from_arrays([*levels, steps], names=[*keys.names, "step"])
        return pd.DataFrame(chances, index, self._states.index("state"))

    def next_state(self, params: Any, history: Iterable[Any] = ()) -> pd.Series:
        """The chance of each state after `history`, given that the sequence goes on."""
        steps = [history] if isinstance(history, str) and history in self.states else list(history)
        if self._design.no_repeats and set(self._states.codes(steps)) >= set(range(len(self._states))):
            raise DataError("The history has visited every state, so under no_repeats none can follow.")
        return self.probabilities(params, [steps]).iloc[-1].rename("probability")

    def _theta(self, params: Any, model: DigraphModel) -> Array:
        given = params if isinstance(params, Mapping | pd.Series) else getattr(params, "params", None)
        if given is None or set(given.keys()) != set(self.names):
            raise SpecificationError(
                "params must be a fit of this model, or a dict with a value for each of "
                f"{quoted(self.names)}."
            )
        theta = finite_numbers([given[name] for name in self.names], "params") / np.diag(model.basis)
        if self._length is not None and not 0 < theta[model.design.n_terms] < self._length.upper:
            raise SpecificationError(
                f"{self._length.parameter} must be between 0 and {self._length.upper:g}."
            )
        return theta


def _named(option: str, sources: Any, build: Callable[[Any, str], Any]) -> dict[str, Any]:
    if sources is not None and not isinstance(sources, Mapping):
        raise SpecificationError(f'{option} must be a dict that names each one, as in {{"causal": ...}}.')
    if sources and len(sources) > MOST_TERMS:
        raise LimitError(f"There are {len(sources):,} {option}, and the limit is {MOST_TERMS}.")
    return {str(name): build(source, name) for name, source in (sources or {}).items()}


def _check_names(names: tuple[str, ...]) -> None:
    if not names:
        raise SpecificationError("The model has no parameters. Give it a digraph, a feature or a length.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SpecificationError(
            f"Two parameters would be called {quoted(twice)}. Rename the digraph or feature."
        )


def _decay(mu: Any, has_update: bool, has_digraphs: bool) -> float | None:
    if has_update and mu != USUAL_MU:
        raise SpecificationError("update replaces the decay by mu, so give only one of them.")
    if isinstance(mu, str) and mu == "estimate":
        if not has_digraphs:
            raise SpecificationError("mu acts only through digraphs, so without one it cannot be estimated.")
        return None
    if not isinstance(mu, Real) or not np.isfinite(float(mu)):
        raise SpecificationError(f"mu must be a number or 'estimate', not {mu!r}.")
    return float(mu)


def _length_law(length: Any, no_repeats: bool) -> LengthLaw | None:
    if length == "poisson":
        return TruncatedPoisson() if no_repeats else Poisson()
    if length == "binomial" and no_repeats:
        return Binomial()
    if length == "binomial":
        raise SpecificationError(
            f"A binomial length counts the states visited, so it needs {spelt('no_repeats', True)}."
        )
    if length is not None:
        raise SpecificationError(f"length must be 'poisson', 'binomial' or None, not {length!r}.")
    return None


def _per_sequence(sequences: Sequences, role: str, source: Any) -> Any:
    """A cluster, weight or group for each sequence, from a column or a value for each row or sequence."""
    as_labels = role not in NUMBER_ROLES
    if isinstance(source, str):
        return sequences.constant(source, as_labels)
    values = as_column(source, role, as_labels)
    if sequences.row_owners is not None and len(values) == len(sequences.row_owners):
        return sequences.one_each(values, role)
    return values
