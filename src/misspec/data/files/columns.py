"""Decide, once for the whole file, whether a column is numbers or labels, and convert it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from misspec.data.files import spelling
from misspec.data.files.source import Source
from misspec.data.files.spelling import MISSING, MISSING_AMONG_NUMBERS, MISSING_CODES, among, matches
from misspec.errors import DataError, listing

MOST_NUMBERS_KEPT = 100_000  # distinct spellings remembered, unless the column is asked for as labels
_EXACT_INTEGERS = 2**53

_DECORATED = r"^[(<>≤≥~]? ?[-+]?[\p{Nd}.,']*\p{Nd}[\p{Nd}.,' ]*"
_SYMBOL_AFTER = _DECORATED + r"[%)*-]?$"  # 12%, <0.5, (3.2)
_UNIT_AFTER = _DECORATED + r"[\pL°/²³]{1,8}$|^[A-Z]{3} [-0-9.,]+$"  # 12 kg, USD 12
_MOST_DOSES = 12  # more labels such as "5 mg" than this are measurements
_CASE_MATTERS = re.compile(r"(.)\1|(?=.*\d)[\w-]{8,}")  # genotypes such as Aa, and generated ids
_ANSWERS = [{"yes", "no"}, {"y", "n"}, {"true", "false"}, {"t", "f"}, {"male", "female"}, {"m", "f"}]


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def plain_numbers(cells: pa.ChunkedArray, source: Source) -> tuple[pa.ChunkedArray, set[str]] | None:
    """The cells as floats and the missing codes among them, if nothing about them needs a decision."""
    kind, codes = cells.type, set()
    if pa.types.is_floating(kind):
        return cells.cast(pa.float64()), codes
    if not (pa.types.is_integer(kind) or (is_text(kind) and source.habits.points_are_decimal)):
        return None
    numbers = _floats(cells)
    if numbers is None and is_text(kind):
        cells = pc.ascii_trim_whitespace(cells)
        missing = pc.is_in(cells, pa.array(MISSING_CODES, kind))
        codes = set(cells.filter(missing).unique().to_pylist())
        numbers = _floats(pc.if_else(missing, None, cells))
    if numbers is None or (pc.max(pc.abs(numbers)).as_py() or 0) >= _EXACT_INTEGERS:
        return None
    return numbers, codes


def _floats(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    try:
        cells[:100].cast(pa.float64())  # a failing cast is slow, so fail on a few cells
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _encode(cells: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.integer]]:
    """The distinct cells as tidy text, and each row's position among them. A null is an empty cell."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    encoded = cells.combine_chunks().dictionary_encode(null_encoding="encode")
    words = encoded.dictionary
    if pa.types.is_boolean(words.type):
        words = pc.if_else(words, "True", "False")
    return spelling.tidy_all(words.cast(pa.string()).fill_null("")), encoded.indices.to_numpy()


@dataclass(frozen=True)
class Numbers:
    mark: str = "."

    def convert(self, cells: pa.ChunkedArray) -> NDArray[np.float64]:
        words, positions = _encode(cells)
        present = pc.if_else(among(words, MISSING_CODES), None, words)
        numbers = spelling.plain(spelling.bare(present), self.mark).cast(pa.float64())
        return numbers.to_numpy(zero_copy_only=False)[positions]


@dataclass(frozen=True)
class Lookup:
    """The value of each spelling. Any other cell is missing."""

    words: pa.Array
    values: pd.api.extensions.ExtensionArray

    def convert(self, cells: pa.ChunkedArray) -> pd.api.extensions.ExtensionArray:
        words, positions = _encode(cells)
        found = pc.index_in(words, self.words).fill_null(-1).to_numpy()
        return self.values.take(found[positions], allow_fill=True)


def missing_note(name: str, codes: Iterable[str]) -> list[str]:
    shown = sorted(map(repr, set(codes) - {""}))
    return [f"In {name!r}, {listing(shown)} was read as missing."] if shown else []


class Tally:
    """What a column holds, gathered a table at a time."""

    def __init__(self, source: Source, column: int, as_labels: bool) -> None:
        self.source, self.name, self.as_labels = source, source.header[column], as_labels
        self.value_labels = source.value_labels(column)
        self.rows = 0
        self.counts: Counter[str] = Counter()  # cells of each kind
        self.first: dict[str, tuple[int, str]] = {}  # the row and spelling of the first of each kind
        self.first_rows: dict[str, int] = {}  # of each spelling
        self.currencies: set[str] = set()
        self.notes: list[str] = []

    def add(self, cells: pa.ChunkedArray) -> None:
        if pa.types.is_nested(cells.type):
            raise DataError(
                f"{self.source.origin.name}: column {self.name!r} holds {cells.type}, not single values."
            )
        self.as_labels |= pa.types.is_dictionary(cells.type)
        words, positions = _encode(cells)
        counts = np.bincount(positions, minlength=len(words))
        # Words are numbered as they first appear, so each first appearance raises the running maximum.
        rows = self.rows + np.searchsorted(np.maximum.accumulate(positions), np.arange(len(words)))
        self.rows += len(cells)

        bare = spelling.bare(words)
        point, comma = (matches(bare, pattern) for pattern in spelling.WRITTEN_WITH.values())
        number, missing = point | comma, among(words, MISSING_CODES)
        text = ~number & ~missing
        kinds = {"number": number, "text": text, "missing": missing, ".": point & ~comma, ",": comma & ~point}
        kinds |= {f"1{mark}234": matches(bare, pattern) for mark, pattern in spelling.TWO_WAYS.items()}
        if text.any():
            kinds["symbol"] = text & matches(bare, _SYMBOL_AFTER)
            kinds["unit"] = text & matches(bare, _UNIT_AFTER)
            kinds["undecoded"] = matches(words, "\ufffd")
        signed = words.filter(number & matches(words, f"[{spelling.CURRENCY}]")).to_pylist()
        self.currencies |= set("".join(signed)) & set(spelling.CURRENCY)
        for kind, chosen in kinds.items():
            if chosen.any():
                at = int(chosen.argmax())
                self.counts[kind] += int(counts[chosen].sum())
                self.first.setdefault(kind, (int(rows[at]), words[at].as_py()))

        room = len(words) if self.as_labels else MOST_NUMBERS_KEPT - len(self.first_rows)
        kept = ~number | (np.cumsum(number) <= room)
        for word, row in zip(words.filter(kept).to_pylist(), rows[kept].tolist(), strict=True):
            self.first_rows.setdefault(word, row)

    def decide(self) -> Numbers | Lookup:
        """How to read the column. Anything that the user should know goes to `notes`."""
        if self.value_labels and (labelled := self._labelled()):
            return labelled
        return self._labels() if self.counts["text"] else self._numbers()

    def _refuse(self, cell: tuple[int, str], problem: str) -> NoReturn:
        row, word = cell
        raise DataError(f"{self.source.place(row)}, column {self.name!r}: {word[:60]!r} {problem}")

    def _beside(self, cell: tuple[int, str]) -> str:
        return f"{cell[1]!r} ({self.source.place(cell[0]).rpartition(', ')[2]})"

    def _words(self, missing: Iterable[str]) -> list[str]:
        """The spellings that are not missing."""
        codes = self.first_rows.keys() & missing
        self.notes += missing_note(self.name, codes)
        return [word for word in self.first_rows if word not in codes]

    def _numbers(self) -> Numbers | Lookup:
        words = self._words(MISSING_CODES)
        if len(self.currencies) > 1:
            self._refuse(
                self.first["number"],
                f"is among amounts in {listing(sorted(self.currencies))}. Use one currency.",
            )
        if self.currencies:
            self.notes.append(f"In {self.name!r}, the sign {min(self.currencies)} was dropped.")
        mark = self._decimal_mark()
        plain = spelling.plain(spelling.bare(pa.array(words, pa.string())), mark)
        digits = pc.replace_substring_regex(plain, r"\.0*$", "")
        values: NDArray[np.float64 | np.int64] = plain.cast(pa.float64()).to_numpy()
        whole = matches(digits, r"^-?[0-9]{1,18}$")
        if not self.as_labels:
            long = matches(digits, r"^-?[1-9][0-9]{15,}$")
            if len(np.unique(values[long])) < len(digits.filter(long).unique()):
                word = words[long.argmax()]
                self._refuse(
                    (self.first_rows[word], word),
                    f"has too many digits for a number. If these are ids, use C({self.name}) or cluster=.",
                )
            return Numbers(mark)
        if whole.all():
            values = digits.cast(pa.int64()).to_numpy()
        if len(np.unique(values)) < len(digits.unique()):
            self.notes.append(
                f"{self.name!r} was read as text, because ids that differ are equal as numbers."
            )
            return _categories(words, words, sorted(words))
        array = (
            pd.array(values, dtype="Int64") if whole.all() and self.counts["missing"] else _unmasked(values)
        )
        return Lookup(pa.array(words, pa.string()), array)

    def _decimal_mark(self) -> str:
        first, habits = self.first, self.source.habits
        for one, other in (".", ","), ("1.234", "1,234"):
            if one in first and other in first:
                rare, usual = sorted((one, other), key=self.counts.__getitem__)
                self._refuse(
                    first[rare],
                    f"and {self._beside(first[usual])} use different marks. "
                    "Write the column with one decimal mark and no thousands marks.",
                )
        mark = next((mark for mark in ".," if mark in first), habits.decimal)
        if mark is None:
            unclear = first.get("1,234") or (None if habits.points_are_decimal else first.get("1.234"))
            if unclear:
                self._refuse(
                    unclear,
                    "could have a decimal mark or a thousands mark. Remove thousands marks from the column, "
                    "or write one of its decimals with a fourth digit.",
                )
            return "."
        if mark == "," and first.keys() & {",", "1,234"}:
            self.notes.append("Commas in numbers were read as decimal marks.")
        if grouped := first.get("1,234" if mark == "." else "1.234"):
            self.notes.append(
                f"In {self.name!r}, {grouped[1]!r} was read as {re.sub('[.,]', '', grouped[1])}."
            )
        return mark

    def _labels(self) -> Lookup:
        if "undecoded" in self.first:
            self._refuse(
                self.first["undecoded"], "has a character that cannot be decoded. Save the file as UTF-8."
            )
        if not self.as_labels:
            self._refuse_disguised_numbers()
        doubtful = self._doubtful_missing()
        words = self._words(MISSING | doubtful)
        if kept := sorted(set(words) & (MISSING_AMONG_NUMBERS | {"None"})):
            self.notes.append(
                f"In {self.name!r}, {listing(map(repr, kept))} was read as a label; "
                "empty those cells if they are missing."
            )
        self._check_case(words)
        return _categories(words, words, sorted(words))

    def _refuse_disguised_numbers(self) -> None:
        counts = self.counts
        words = pa.array([word for word in self.first_rows if word not in MISSING_CODES], pa.string())
        numbers = matches(spelling.bare(words), "|".join(spelling.WRITTEN_WITH.values())).sum()
        numeric = counts["number"] + counts["symbol"] * (
            len(words) > _MOST_DOSES or "%" in self.first.get("symbol", (0, ""))[1]
        )
        numeric += counts["unit"] * (len(words) > _MOST_DOSES)
        if 2 * numeric >= counts["number"] + counts["text"] or (2 * numbers > len(words) > _MOST_DOSES):
            self._refuse(
                self.first["text"],
                "is not a plain number, in a column that is mostly numbers. Correct such cells, or empty them "
                f"if they are missing. If the column holds categories, use C({self.name}).",
            )

    def _doubtful_missing(self) -> frozenset[str]:
        """Which of the codes that can also be labels, such as NA, are clearly missing here."""
        others = self.first_rows.keys() - MISSING_CODES
        if {word.casefold() for word in others} in _ANSWERS:
            return MISSING_AMONG_NUMBERS
        if all(re.fullmatch("[A-Z]{2,5}", word) for word in others):  # Namibia, North America
            return self.source.habits.missing - {"NA"}
        return self.source.habits.missing

    def _check_case(self, words: list[str]) -> None:
        spellings = defaultdict(list)
        for word in words:
            spellings[word.casefold()].append(word)
        clashes = {folded: same for folded, same in spellings.items() if len(same) > 1}
        for folded, (one, other, *_) in clashes.items():
            can_differ = _CASE_MATTERS.fullmatch(folded)
            if not (can_differ and self.as_labels):
                self._refuse(
                    (self.first_rows[other], other),
                    f"differs from {self._beside((self.first_rows[one], one))} only in case. Spell them alike, or "
                    + (
                        f"use C({self.name}) to keep them apart."
                        if can_differ
                        else "give them different names."
                    ),
                )
        if clashes:
            self.notes.append(f"In {self.name!r}, labels that differ only in case were kept apart.")

    def _labelled(self) -> Lookup | None:
        """Value labels make categories if they cover every value, or if categories were asked for."""
        words = [word for word in self.first_rows if word not in ("", "nan")]
        textual = any(isinstance(code, str) for code in self.value_labels)
        labels = {
            spelling.tidy(code) if textual else code: label for code, label in self.value_labels.items()
        }
        codes = {word if textual else float(word): word for word in words}
        used = [code for code in labels if code in codes]
        if not used:
            return None
        if len(used) < len(codes) and not (self.as_labels or textual):
            shown = listing((f"{codes[code]} = {labels[code]!r}" for code in used), most=3)
            self.notes.append(
                f"{self.name!r} was read as numbers, as only some values have labels ({shown})."
            )
            return None
        order = used if len(used) == len(codes) else sorted(codes)
        names = [spelling.tidy(labels.get(code, codes[code])) for code in order]
        repeats = Counter(names)
        words = [codes[code] for code in order]
        names = [
            f"{name} ({word})" if repeats[name] > 1 else name for name, word in zip(names, words, strict=True)
        ]
        self.notes.append(f"{self.name!r} was read by the file's value labels, in their order.")
        return _categories(words, names, names)


def _categories(words: Sequence[str], labels: Sequence[str], order: Sequence[str]) -> Lookup:
    return Lookup(pa.array(words, pa.string()), pd.Categorical(labels, categories=order))


def _unmasked(values: NDArray[np.float64 | np.int64]) -> pd.api.extensions.ExtensionArray:
    return pd.arrays.NumpyExtensionArray(values)
