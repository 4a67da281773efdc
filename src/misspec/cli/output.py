"""Send a command's results to the terminal or a file, in the format asked for."""

import glob
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from misspec.cli.options import Format, Output
from misspec.errors import MisspecError, SpecificationError
from misspec.reporting.saving import require_writable, write_atomically
from misspec.reporting.summary import Summary
from misspec.reporting.text import as_text
lazy from misspec.reporting.analysis import Refusal, labelled, summaries
lazy from misspec.reporting.html import as_page
lazy from misspec.reporting.markup import as_latex, as_markdown
lazy from misspec.reporting.plain import as_plain
lazy from misspec.reporting.tables import FitTable, table

SUFFIXES: dict[str, Format] = {
    ".md": "markdown",
    ".tex": "latex",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
    ".json": "json",
}
"""The format that the name of an output suggests."""


class Printer:
    """Collects results. Text for the terminal is printed at once, so estimates never wait for a slow test."""

    def __init__(self, format: Format, path: Path | None) -> None:
        self.format, self.path = format, path
        self._data: dict[str, Any] = {}
        self._summaries: list[Summary] = []
        self._csv = ""
        self._failures: list[MisspecError] = []

    def show(self, results: Any, key: str | None = None, *, briefly: bool = False) -> None:
        """Add a result, or a list or mapping of them. In JSON it is under `key`, or else at the top."""
        if self.format == "json":
            self._data |= {key: as_plain(results)} if key else as_plain(results)
        elif self.format == "csv" and key is None:
            self._show_as_csv(results)
        else:
            for summary in summaries(results, briefly):
                self._add(summary)

    def add_data(self, key: str, value: Any) -> None:
        """Add to the JSON what the other formats already show, or have no room for."""
        if self.format == "json":
            self.show(value, key)

    def show_notes(self, notes: Sequence[str]) -> None:
        """How the data were read, for a result that does not say so itself."""
        self.add_data("data_notes", notes)
        if notes:
            self._add(Summary("The data", [], notes))

    def show_required(self, results: Any, key: str | None = None) -> None:
        """Like `show`, but a refusal among them fails the command, once the other results are out."""
        refused = [(prefix, result) for prefix, result in labelled(results) if isinstance(result, Refusal)]
        self._failures += [type(refusal.error)(prefix + refusal.verdict) for prefix, refusal in refused]
        if not isinstance(results, Refusal):
            self.show(results, key)
        elif key is not None:
            self.add_data(key, results)
        else:
            raise results.error

    def finish(self) -> None:
        if self.path is not None:
            write_atomically(self.path, self._document())
            print(f"Wrote {self.path}", file=sys.stderr)
        elif self.format != "text":
            print_document(self._document())
        if self._failures:
            raise type(self._failures[0])("\n".join(map(str, self._failures)))

    def _show_as_csv(self, result: Any) -> None:
        estimates = result if isinstance(result, FitTable) else table(result)
        self._csv = estimates.to_csv()
        self._add(Summary("", [], estimates.notes))

    def _add(self, summary: Summary) -> None:
        if self.format == "csv":
            print(as_text(summary), file=sys.stderr)
        elif self.format == "text" and self.path is None:
            _print_for_terminal("\n" * bool(self._summaries) + as_text(summary) + "\n")
        self._summaries.append(summary)

    def _document(self) -> str:
        if self.format == "json":
            return json.dumps(self._data, indent=2, allow_nan=False) + "\n"
        if self.format == "csv":
            return self._csv
        if self.format == "html":
            return as_page(self._summaries)
        render = {"text": as_text, "markdown": as_markdown, "latex": as_latex}[self.format]
        return "\n\n".join(map(render, self._summaries)) + "\n"


@contextmanager
def printing(output: Output, inputs: Sequence[Path], *, has_csv: bool = False) -> Iterator[Printer]:
    """Check the destination before any work is done, and write to it only if the block succeeds."""
    if output.json and output.format not in (None, "json"):
        raise SpecificationError(f"--json and --format {output.format} disagree. Remove one.")
    path = destination(output.output, inputs)
    suggested = SUFFIXES.get(path.suffix.lower()) if path else None
    format = "json" if output.json else output.format or suggested or "text"
    if format == "csv" and not has_csv:
        raise SpecificationError(
            "CSV is for the estimates of misspec fit and misspec table. Use --json here."
        )
    if path and not output.format and not output.json and path.suffix.lower() in _NOT_WRITTEN:
        raise SpecificationError(
            f"misspec does not write {path.suffix} files. Use .csv, .html, .md, .tex, .txt or .json."
        )
    printer = Printer(format, path)
    yield printer
    printer.finish()


_NOT_WRITTEN = (".xlsx", ".xls", ".docx", ".pdf", ".png", ".parquet", ".dta", ".sav", ".tsv", ".py")
"""Suffixes that would promise a format which the command cannot write."""


def destination(path: Path | None, inputs: Sequence[Path]) -> Path | None:
    """The file to write, once it is known to be none of the inputs. None is standard output."""
    if path is None or str(path) == "-":
        return None
    path = path.expanduser()
    require_writable(path)
    if path.is_file() and any(
        os.path.samestat(path.stat(), read) for name in inputs for read in _files_read(name)
    ):
        raise SpecificationError(
            f"{path} is an input, so it will not be overwritten. Choose another name for the output."
        )
    return path


def _files_read(name: Path) -> Iterator[os.stat_result]:
    if str(name) == "-":
        with suppress(OSError, ValueError):
            yield os.fstat(sys.stdin.fileno())
        return
    name = name.expanduser()
    for match in [name] if name.exists() else map(Path, glob.iglob(str(name), recursive=True)):  # noqa: PTH207
        yield from (
            file.stat() for file in (match.rglob("*") if match.is_dir() else [match]) if file.exists()
        )


def print_document(text: str) -> None:
    """Bytes that are the same as the file's would be, whatever the terminal's encoding."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))


def _print_for_terminal(text: str) -> None:
    """A character that the terminal's encoding lacks is shown as an escape."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
