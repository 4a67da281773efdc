"""Data and formulas as users give them."""

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import misspec as ms

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"y": RNG.normal(size=200), "x": RNG.normal(size=200), "t": RNG.uniform(1, 2, 200)}
    | {
        "g": RNG.choice(["b", "a", "c"], 200),
        "h": RNG.choice(["u", "v"], 200),
        "k": RNG.integers(3, size=200),
    }
    | {"my col": RNG.normal(size=200), "site": RNG.integers(20, size=200)}
)


@pytest.mark.parametrize(
    "terms",
    [
        *("x * g", "0 + g + h", "g:h", "x:g", "0 + x:g:h + g", "g * h * x", "g / x", "(x + t + h)**2"),
        *("C(k) + log(t)", "C(g, contr.sum) * x", "C(g, contr.treatment('c'))", "C(k, levels=[2, 0, 1])"),
        *(
            "center(x) * scale(t)",
            "poly(x, 3)",
            "bs(x, df=5)",
            "I(x**2) + {x * t}",
            "`my col` * h",
            "I(x > 0)",
        ),
    ],
)
def test_the_design_has_formulaics_names_and_columns(terms):
    design = formulaic.model_matrix(terms, DATA, context={}).astype(float)
    fit = ms.fit(f"y ~ {terms}", DATA, "gaussian")
    assert list(fit.params.index) == [*design.columns, "log_sigma"]
    np.testing.assert_allclose(fit.params.iloc[:-1], np.linalg.lstsq(design, DATA.y)[0], rtol=1e-8)


def with_gaps():
    data = DATA.astype({"site": float})
    data.loc[3, "x"] = data.loc[5, "g"] = data.loc[8, "site"] = data.loc[13, "t"] = data.loc[21, "my col"] = (
        np.nan
    )
    return data


def saved(suffix):
    def save(data, folder):
        path = folder / f"data.{suffix}"
        getattr(data, f"to_{suffix}")(path, index=False)
        return path

    return save


CONTAINERS = {
    "pandas": lambda data, _: data,
    "nullable": lambda data, _: data.convert_dtypes(),
    "categorical": lambda data, _: data.astype({"g": "category"}),
    "repeated index": lambda data, _: data.set_axis([0] * len(data)),
    "polars": lambda data, _: pl.from_pandas(data),
    "polars with NaN": lambda data, _: pl.from_pandas(data, nan_to_null=False),
    "lazy polars": lambda data, _: pl.from_pandas(data).lazy(),
    "arrow": lambda data, _: pa.table(data),
    "arrays": lambda data, _: {name: data[name].to_numpy() for name in data},
    "lists": lambda data, _: data.to_dict("list"),
    "csv": saved("csv"),
    "parquet": saved("parquet"),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_incomplete_rows_go_with_their_ids_and_weights(container, tmp_path):
    options = {"family": "gaussian", "cluster": "site", "weights": "t"}
    fit = ms.fit("y ~ center(x) + g", CONTAINERS[container](with_gaps(), tmp_path), **options)
    complete = ms.fit("y ~ center(x) + g", DATA.drop([3, 5, 8, 13]), **options)
    pd.testing.assert_frame_equal(fit.conf_int(), complete.conf_int(), rtol=1e-9)
    assert "Dropped 4 rows of 200 with no value in x (1), g (1), site (1) and t (1)." in fit.notes


def test_the_users_data_are_neither_changed_nor_followed():
    data = {"y": DATA.y.to_numpy().copy(), "x": DATA.x.to_numpy().copy()}
    fit = ms.fit("y ~ x", data, "gaussian")
    expected = ms.fit("y ~ x", DATA, "gaussian", cov="sandwich").se
    np.testing.assert_array_equal(data["x"], DATA.x)
    data["x"][:] = data["y"][:] = 0
    np.testing.assert_allclose(fit.with_cov("sandwich").se, expected)


def test_a_column_name_is_never_run_as_code(tmp_path):
    name = f"open({str(tmp_path / 'ran')!r}, 'w')"
    fit = ms.fit("y ~ .", {"y": DATA.y, name: DATA.x}, "gaussian")
    assert list(fit.params.index) == ["Intercept", name, "log_sigma"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"family": None}, "needs a family.*gaussian.*poisson"),
        ("y ~ x", {"family": "poison"}, "Did you mean 'poisson'"),
        ("y ~ x", {"family": "poisson"}, "must be zero or more"),
        ("y ~ x", {"cov": "robust"}, "no covariance 'robust'"),
        ("y ~ x", {"weights": "x"}, "negative or infinite in data rows"),
        ("y ~ x", {"freq_weights": "t"}, "not whole"),
        ("y ~ x", {"cluster": "sight"}, "Did you mean 'site'"),
        ("y ~ x^2", {}, r"Write I\(x\*\*2\)"),
        ("y ~ I(x^2)", {}, "not a power"),
        ("y ~ my col", {}, "backticks"),
        ("y ~ log(k)", {}, "infinite or undefined in data rows"),
        ("y ~ C(t)", {}, "looks like an id"),
        ("g ~ x", {}, "must be numbers"),
        ("y x", {}, "no response"),
    ],
)
def test_mistakes_are_named_with_their_remedy(formula, options, message):
    with pytest.raises(ms.MisspecError, match=message):
        ms.fit(formula, DATA, **{"family": "gaussian"} | options)
