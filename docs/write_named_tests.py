"""Write the table of named tests in check.md from their declarations."""

import re
from pathlib import Path

from misspec.inference.misspecification import TESTS

PAGE = Path(__file__).with_name("check.md")


def with_table(page):
    rows = [
        f"| `{name}` | {test.description} | {'Yes' if test.is_invariant else 'No'} |\n"
        for name, test in TESTS.items()
    ]
    header = "| Test | s | Invariant |\n|---|---|---|\n"
    return re.sub(re.escape(header) + r"(\|.*\n)*", lambda _: header + "".join(rows), page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
