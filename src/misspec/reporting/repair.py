"""A repair: the outcome, each step, how the effects moved, and the final fit."""

from misspec.inference.repair.search import Repair
from misspec.reporting.check import diagnosis
from misspec.reporting.summary import Summary, Table, number, p_equals, pvalue

EFFECTS_SHOWN = 25
"""The most rows in the table of effects."""


def summarise(result: Repair) -> Summary:
    body: list[str | Table] = [_verdict(result)]
    if len(result.steps) > 1:
        body += [_steps(result), *_effects(result)]
        body.append(Table(["The final model"], [[result.steps.call.iloc[-1]]]))
    final = result.fit.summary()
    notes = dict.fromkeys([*result.notes, *final.notes])
    return Summary(f"Repair of {result.start}", [*body, final.title, *final.body], [*notes])


def _verdict(result: Repair) -> str:
    count, last = len(result.steps) - 1, result.checks[-1]
    after = f"After {count} change{'s' * (count > 1)}" if count else "With no change"
    if last is None or last.pvalue is None:
        return f"{after}, the search stopped. {result.stopped}"
    if result.passes:
        return f"{after}, the model is not rejected ({p_equals(last.pvalue)}). That does not make it right."
    outcome = f"{after}, the model is still rejected ({p_equals(last.pvalue)}), so keep to its robust errors."
    return " ".join([outcome, *diagnosis(last), result.stopped])


def _steps(result: Repair) -> Table:
    rows = [
        [f"{place}. {row.change}", number(row.gain), pvalue(row.pvalue), number(row.movement, 2)]
        for place, row in result.steps.iterrows()
    ]
    return Table(["Change", "gain in BIC", "check's p", "effects moved, in se"], rows)


def _effects(result: Repair) -> list[Table]:
    ends = result.effects.iloc[[0, -1], :EFFECTS_SHOWN].T
    rows = [[name, *map(number, values)] for name, values in ends.iterrows()]
    return [Table(["Average effect on the response", "at the start", "at the end"], rows)] if rows else []
