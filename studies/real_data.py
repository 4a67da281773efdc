"""Every interval that misspec prints, on samples from real populations, with default settings.

Run it with `--only tuning` or `--only reporting` for one half, or with part of a design's name.
The oracle's interval is the estimate plus and minus the 95% quantile of its actual error.
"""

import functools

import numpy as np
import pandas as pd
from harness import options, show, simulate
from real_designs import REPORTING, TUNING

import misspec as ms

HALVES = {"tuning": TUNING, "reporting": REPORTING}
KINDS = ["slopes", "intercepts", "dispersions", "thresholds", "effects", "predictions"]
SELDOM_MARKED = 0.2
"""A parameter that is marked as long-tailed in more runs than this is listed apart."""


def kind_of(fit, name):
    model = fit.estimate.model
    if model.is_effect(name):
        return "slopes"
    return "dispersions" if name in model.dispersions else "thresholds" if "|" in name else "intercepts"


def intervals(fit, row):
    """By kind and name, each estimate with its interval and its mark."""
    effects = ms.marginal_effects(fit)
    parameters = pd.concat([fit.params, fit.conf_int(), fit.is_long_tailed], axis=1)
    found = {(kind_of(fit, name), name): values for name, *values in parameters.itertuples()}
    for name, *values in pd.concat([effects.params, effects.conf_int()], axis=1).itertuples():
        found["effects", name] = [*values, fit.is_long_tailed.get(name.partition("[")[0], False)]
    for name, table in {"average": fit.predict(average=True), "one row": fit.predict(row)}.items():
        ends = [np.ravel(table[column]) for column in ("estimate", "lower", "upper")]
        for level, values in enumerate(zip(*ends, strict=True)):
            found["predictions", f"{name} {level}"] = [*values, False]
    return found


@functools.cache
def truths(half, place):
    design = HALVES[half][place]
    return {key: values[0] for key, values in intervals(design.truth, design.population[:1]).items()}


def trial(half, place, size, rng):
    design, truth = HALVES[half][place], truths(half, place)
    try:
        fit = design.fit(size, rng)
    except ms.DataError, ms.SpecificationError:  # such as a category with one level left
        return {}
    if fit.names != design.truth.names:  # a level of the response or of a category was not drawn
        return {}
    outcome = {}
    for key, (estimate, lower, upper, is_marked) in intervals(fit, design.population[:1]).items():
        if key in truth and not np.isnan(lower):  # a count that was only 0 or 1 has another effect
            outcome["covers", *key] = lower <= truth[key] <= upper
            outcome["error", *key] = abs(estimate - truth[key])
            outcome["margin", *key] = (upper - lower) / 2
            outcome["marked", *key] = is_marked
    is_slope = np.array([kind_of(fit, name) == "slopes" for name in fit.names]) & ~fit.is_held
    pvalue = ms.wald(fit, np.eye(len(is_slope))[is_slope], design.truth.params[is_slope]).pvalue
    return outcome | {("joint", "", ""): np.nan if pvalue is None else pvalue < 0.05}


def measure(half, place, size, given):
    """A row for each interval of one design and size, the joint test's level, and the runs that were used."""
    name = f"{HALVES[half][place].name} {size}"
    found = simulate(functools.partial(trial, half, place, size), name, given.runs, given.jobs).dropna(
        how="all"
    )
    found.columns = pd.MultiIndex.from_tuples(found.columns)
    each = {
        "coverage": 100 * found["covers"].mean(),
        "length": found["margin"].median() / found["error"].quantile(0.95),
        "marked": found["marked"].mean(),
    }
    return pd.DataFrame(each), 100 * found["joint"].mean(axis=None), len(found)


def span(values):
    ends = dict.fromkeys(f"{value:.1f}" for value in (values.min(), values.max()))
    return " to ".join(ends) if len(values) else ""


def report(half, given):
    rows, apart, every = [], [], []
    for place, design in enumerate(HALVES[half]):
        for size in design.sizes if given.only in f"{half} {design.name}" else ():
            each, joint, runs = measure(half, place, size, given)
            kept, cell = each[each.marked <= SELDOM_MARKED], {"population": design.name, "size": size}
            kinds = kept.index.get_level_values(0)
            coverage = {kind: span(kept.coverage[kinds == kind]) for kind in KINDS}
            rows.append(
                cell
                | coverage
                | {"longest": f"{kept.length.max():.2f}", "joint": f"{joint:.1f}", "runs": runs}
            )
            every.append(kept.assign(kind=kinds, is_smallest=size == design.sizes[0]))
            for (_, name), found in each[each.marked > SELDOM_MARKED].round(2).iterrows():
                apart.append(cell | {"interval": name} | found.to_dict())
    if rows:
        show(f"The {half} half: lowest and highest coverage of each kind", rows)
        show("Those that are often marked as long-tailed", apart or [{"interval": "none"}])
        show("All that are seldom marked", summary(pd.concat(every)))


def summary(every):
    return [
        {
            "kind": kind,
            "intervals": len(found),
            "mean": f"{found.coverage.mean():.1f}",
            "range": span(found.coverage),
            "below 92.5": (found.coverage < 92.5).sum(),
            "above 98": (found.coverage > 98).sum(),
            "longest past the smallest size": f"{found.length[~found.is_smallest].max():.2f}",
        }
        for kind in KINDS
        if len(found := every[every.kind == kind])
    ]


if __name__ == "__main__":
    given = options(__doc__, runs=1000)
    for half in HALVES:
        report(half, given)
