"""Summaries as HTML. Jinja escapes everything that goes into a template."""

import functools
from collections.abc import Sequence
from typing import Any

import jinja2

from misspec.reporting.summary import Summary, Table
from misspec.reporting.text import printable


def as_fragment(summary: Summary) -> str:
    """For a notebook, whose own styles apply."""
    return render("fragment.html", summary=summary)


def as_page(summaries: Sequence[Summary]) -> str:
    return render("summaries.html", title=summaries[0].title or "Estimates", summaries=summaries)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("misspec.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.tests["table"] = lambda part: isinstance(part, Table)
    return environment
