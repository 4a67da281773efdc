"""One generalized information matrix test."""

from misspec.inference.misspecification.results import GIMT
from misspec.reporting.check import basis, outcome
from misspec.reporting.summary import Summary, Table, number, pvalue


def summarise(result: GIMT) -> Summary:
    body: list[str | Table] = [outcome(result)]
    notes = [*result.notes]
    if result.statistic is not None:
        row = [
            number(result.statistic),
            str(result.df),
            pvalue(result.pvalue),
            pvalue(result.asymptotic_pvalue),
        ]
        body += [Table(["statistic", "df", "p", "asymptotic p"], [row], text_columns=0), basis(result)]
    if result.asymptotic_pvalue is not None:
        notes.append("The asymptotic p-value can be far too small, even with thousands of observations.")
    return Summary(f"{result.test} test, with the {result.variance} variance, of {result.model}", body, notes)
