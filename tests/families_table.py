"""The manual's table of families, from their declarations. Run this file to write it into the page."""

import re
from pathlib import Path

from misspec.models.families import FAMILIES, built_in

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
HEADING = "| Family | Response | Model | Further parameters | Options |\n|---|---|---|---|---|\n"


def row(family):
    response = "two values" if family.response == "binary" else family.support or "a number"
    if family.traits.censored_at:
        response = "a number, with censored values recorded as the limit"
    further = [f"`{prefix}` terms" for prefix, _ in family.parts if prefix]
    further += [f"`{name}`" for name in family.auxiliary]
    if family.levels:
        further = ["Cutpoints, named for the levels on either side" if family.cutpoint else "`LEVEL:` terms"]
    options = [f"`{name}`" for name in family.options if name not in ("offset", *family.auxiliary)]
    response = response.partition(" (")[0].capitalize()
    cells = [f"`{family.name}`", response, family.traits.summary, ", ".join(further), ", ".join(options)]
    return f"| {' | '.join(cells)} |\n"


def filled_page():
    table = HEADING + "".join(row(built_in(name)) for name in FAMILIES)
    return re.sub(rf"{re.escape(HEADING)}(\|.*\n)*", lambda _: table, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(filled_page(), encoding="utf-8")
