"""Write the manual's tables of families and of named tests from their declarations."""

import re
from pathlib import Path

from misspec.inference.misspecification import TESTS
from misspec.models.families import FAMILIES, built_in
from misspec.models.families.censored import Limits


def family_row(family):
    response = "two values" if family.response == "binary" else family.support or "a number"
    if family.response == "binary":
        response += ", or a share from 0 to 1"
    if isinstance(family.censoring, Limits):
        response = "a number, with censored values recorded as the limit"
    further = [f"`{prefix}` terms" for prefix, _ in family.parts if prefix]
    further += [f"`{name}`" for name in family.auxiliary]
    if family.levels:
        further = ["Cutpoints, named for the levels on either side" if family.cutpoint else "`LEVEL:` terms"]
    options = [f"`{name}`" for name in family.options if name not in ("offset", *family.auxiliary)]
    response = response.partition(" (")[0].capitalize()
    cells = [f"`{family.name}`", response, family.traits.summary, ", ".join(further), ", ".join(options)]
    return f"| {' | '.join(cells)} |\n"


def test_row(test):
    return f"| `{test.name}` | {test.description} | {'Yes' if test.is_invariant else 'No'} |\n"


def with_rows(page, heading, rows):
    """The page, with these rows in the table that has this heading."""
    top = f"{heading}\n{'|---' * (heading.count('|') - 1)}|\n"
    above, below = page.read_text(encoding="utf-8").split(top)
    return above + top + "".join(rows) + re.sub(r"\A(\|.*\n)*", "", below)


def filled_pages():
    families, check = (Path(__file__).with_name(name) for name in ("families.md", "check.md"))
    heading = "| Family | Response | Model | Further parameters | Options |"
    return {
        families: with_rows(families, heading, map(family_row, map(built_in, FAMILIES))),
        check: with_rows(check, "| Test | s | Invariant |", map(test_row, TESTS.values())),
    }


if __name__ == "__main__":
    for page, text in filled_pages().items():
        page.write_text(text, encoding="utf-8")
