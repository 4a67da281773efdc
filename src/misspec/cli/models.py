"""From a command's formulas and flags to fitted models."""

import inspect
import itertools
import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import misspec as ms
from misspec.cli.options import Modelling, Reading, Sampling
from misspec.errors import MisspecError, SpecificationError, listing, suggestion
from misspec.models.families import FAMILIES, built_in
lazy from misspec.core.optional_jax import float64, load_jax
lazy from misspec.core.snapshot import is_users
lazy from misspec.io.data import as_table
lazy from misspec.io.read_options import with_options
lazy from misspec.models.specification import Specification

_WITH_FAMILY = re.compile(r"\s*([\w-]+)\s*:\s*(.*~.*)", re.DOTALL)
"""A model written as "poisson: y ~ x"."""


@dataclass(frozen=True)
class Formula:
    text: str
    family: str | None

    def __str__(self) -> str:
        return f"{self.family}: {self.text}" if self.family else self.text


@dataclass(frozen=True)
class ModelFile:
    """A model that a user's Python file defines."""

    path: Path
    name: str

    @classmethod
    def parse(cls, text: str) -> ModelFile:
        path, _, name = text.rpartition(":")
        if not path or not name.isidentifier():
            raise SpecificationError(
                f"--model takes FILE.py:NAME, such as models.py:forgetting, not {text!r}."
            )
        return cls(Path(path).expanduser(), name)

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    @contextmanager
    def loaded(self) -> Iterator[Any]:
        """The model, while it can import the files beside it. Another model's may have the same names."""
        folder, before = self.path.resolve().parent, set(sys.modules)
        sys.path.insert(0, str(folder))
        try:
            yield self.load()
        finally:
            sys.path.remove(str(folder))
            for name in sys.modules.keys() - before:
                file = getattr(sys.modules[name], "__file__", None)
                if file and Path(file).is_relative_to(folder) and is_users(sys.modules[name]):
                    del sys.modules[name]

    def load(self) -> Any:
        defined = self._run()
        models = [
            name
            for name, value in defined.items()
            if isinstance(value, Specification) and not isinstance(value, type)
        ]
        if self.name not in models:
            remedy = (
                suggestion(self.name, models)
                if models
                else "Add: model = ms.Likelihood(function, params={...})."
            )
            raise SpecificationError(f"{self.path} has no Likelihood named {self.name!r}. {remedy}")
        return defined[self.name]

    def _run(self) -> dict[str, Any]:
        with suppress(SpecificationError):  # a sequence model needs no JAX
            load_jax()
        if not self.path.is_file():
            raise SpecificationError(f"There is no file {self.path}. Check the name and the folder.")
        try:
            # What the file prints must not mix with the results, and its constants must not be float32.
            with redirect_stdout(sys.stderr), float64():
                return runpy.run_path(str(self.path))
        except Exception as error:
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_code.co_filename == str(self.path)]
            where = f"{self.path}, line {lines[-1]}" if lines else self.path
            raise SpecificationError(f"{where}: {type(error).__name__}: {error}") from error


Model = Formula | ModelFile


@dataclass(frozen=True)
class Job:
    """The data and the models that a command line names."""

    files: Sequence[Path]
    reading: Reading
    models: Sequence[Model]
    keywords: Sequence[dict[str, Any]]
    sampling: Sampling

    @classmethod
    def of(
        cls, file: Path, words: Sequence[str], reading: Reading, modelling: Modelling, sampling: Sampling
    ) -> Job:
        """The `words` are formulas, after any more files that the shell made of a glob."""
        if re.search(r".~", str(file)) and not file.exists() and any(map(os.path.exists, words)):
            raise SpecificationError("Name the file first, and the formula after it.")
        more = list(itertools.takewhile(os.path.exists, words))
        models = _named_models(words[len(more) :], modelling)
        return cls([file, *map(Path, more)], reading, models, _model_keywords(models, modelling), sampling)

    @property
    def inputs(self) -> list[Path]:
        return [*self.files, *(model.path for model in self.models if isinstance(model, ModelFile))]

    @property
    def names(self) -> list[str]:
        """What to call the files in a report, which should not show the sender's folders."""
        return ["standard input" if str(file) == "-" else file.resolve().name for file in self.files]

    def single(self) -> Job:
        if len(self.models) > 1:
            raise SpecificationError(
                f"This command takes one model, but {len(self.models)} were given. "
                "Use misspec compare or misspec table."
            )
        return self

    def fit(self, by: Sequence[str] = (), **others: Any) -> list[Any]:
        """Fit each model. With several, an error says which one it is about."""
        data = table_of(self.files, self.reading)
        shared = sampling_keywords(self.sampling, by, data.names) | others
        fits = []
        for model, own in zip(self.models, self.keywords, strict=True):
            try:
                with model.loaded() if isinstance(model, ModelFile) else nullcontext(model.text) as given:
                    fits.append(ms.fit(given, data, **own, **shared))
            except MisspecError as error:
                raise error if len(self.models) == 1 else type(error)(f'In "{model}": {error}') from None
        return fits


def table_of(files: Sequence[Path], reading: Reading) -> Any:
    paths = str(files[0]) if len(files) == 1 else files
    return as_table(with_options(paths, reading.sheet, reading.encoding))


def _named_models(formulas: Sequence[str], modelling: Modelling) -> list[Model]:
    """The formulas, each with its family, and then the users' own models."""
    if stray := [text for text in formulas if "~" not in text]:
        raise SpecificationError(
            f"{stray[0]!r} is neither a formula nor a file. Put the whole formula in quotes: 'y ~ x1 + x2'."
        )
    models = [
        Formula(m[2], m[1]) if (m := _WITH_FAMILY.fullmatch(text)) else Formula(text, None)
        for text in formulas
    ]
    families, bare = modelling.family, [model for model in models if model.family is None]
    if families and not bare:
        raise SpecificationError("No formula is waiting for a family. Remove --family, or add a formula.")
    if len(families) > 1 and len(bare) not in (1, len(families)):
        raise SpecificationError(
            f"There are {len(families)} families for {len(bare)} formulas. Give one, or one for each, "
            'or write each model as "poisson: y ~ x".'
        )
    if bare and not families:
        raise SpecificationError(
            f"The formula {bare[0].text!r} needs --family. The families are {listing(FAMILIES, most=30)}."
        )
    shares = iter([families] if len(bare) == 1 else [[family] for family in families * len(bare)])
    completed = [
        Formula(m.text, family) for m in models for family in ([m.family] if m.family else next(shares))
    ]
    if not completed and not modelling.model:
        raise SpecificationError(
            'Give a formula after the file, such as "y ~ x1 + x2", or --model FILE.py:NAME.'
        )
    return [*completed, *map(ModelFile.parse, modelling.model)]


def _model_keywords(models: Sequence[Model], modelling: Modelling) -> list[dict[str, Any]]:
    """A flag goes to the models that can use it. If none can, it goes to all, and `fit` says why not."""
    levels = modelling.levels
    given = {name: value for name, value in vars(modelling).items() if not isinstance(value, tuple)}
    given |= map(_named_value, modelling.option)
    given["absorb"] = modelling.absorb or None
    if levels:
        given["levels"] = _split(levels[0]) if len(levels) == 1 else list(levels)
    keywords: list[dict[str, Any]] = [{"family": m.family} if isinstance(m, Formula) else {} for m in models]
    for name, value in given.items():
        if value is not None:
            for own in [own for own in keywords if _takes(own.get("family"), name)] or keywords:
                own[name] = value
    return keywords


def _named_value(text: str) -> tuple[str, Any]:
    name, _, value = map(str.strip, text.partition("="))
    if not value or name in inspect.signature(ms.fit).parameters:
        raise SpecificationError(
            f"--option takes NAME=VALUE, for a name with no flag of its own, not {text!r}."
        )
    return name, number_or_word(value)


def number_or_word(text: str) -> Any:
    try:
        return float(text)
    except ValueError:
        return text


def _takes(family: Any, option: str) -> bool:
    return family in FAMILIES and option in built_in(family).options


def sampling_keywords(sampling: Sampling, by: Sequence[str], columns: Sequence[str]) -> dict[str, Any]:
    for flag, value in ("--lags", sampling.lags), ("--time", sampling.time):
        if value is not None and sampling.cov != "hac":
            raise SpecificationError(f"{flag} is for time series. Add --cov hac, or remove it.")
    ways = _named_columns(sampling.cluster, columns)
    if len(ways) > 2:
        raise SpecificationError(f"--cluster takes one or two columns, not {listing(ways)}.")
    keywords = {name: value for name, value in vars(sampling).items() if name not in ("lags", "time")}
    if sampling.cov == "hac":
        keywords["cov"] = ms.HAC(sampling.lags, time=sampling.time)
    keywords["cluster"] = ways[0] if len(ways) == 1 else ways or None
    keywords["by"] = _named_columns(by, columns) or None
    return keywords


def _named_columns(texts: Sequence[str], columns: Sequence[str]) -> list[str]:
    return [name for text in texts for name in ([text] if text in columns else _split(text))]


def _split(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]
