"""Families on public data and on simulated files, against values that were computed elsewhere."""

import numpy as np
import pandas as pd
import pytest
from conftest import HERE, public_data, reference

import misspec as ms


@pytest.mark.parametrize("entry", reference("families"), ids=lambda entry: entry["family"])
def test_reference_values(entry):
    data = public_data(entry["package"], entry["item"])
    fit = ms.fit(entry["formula"], data, entry["family"], **entry["options"])
    assert fit.loglik == pytest.approx(entry["loglik"], abs=1e-5)
    assert fit.params[list(entry["params"])].to_dict() == pytest.approx(entry["params"], abs=1e-5)


def test_an_ordered_probit_is_that_of_statsmodels():
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    data = public_data("AER", "Affairs")
    fit = ms.fit("rating ~ age + education", data, "ordered_probit")
    theirs = OrderedModel(data.rating, data[["age", "education"]], distr="probit")
    cuts = fit.params.to_numpy()[2:]
    at = np.array([*fit.params[:2], cuts[0], *np.log(np.diff(cuts))])
    assert theirs.loglike(at) == pytest.approx(fit.loglik, rel=1e-12)
    np.testing.assert_allclose(theirs.score(at), 0, atol=1e-3)
    np.testing.assert_allclose(fit.predict()["estimate"], theirs.predict(at), rtol=1e-9)


@pytest.mark.parametrize("family", ["weibull", "lognormal", "loglogistic"])
def test_a_life_split_into_episodes_has_the_same_fit(family):
    """The second episode enters when the first is censored."""
    whole = public_data("survival", "veteran").assign(start=0.0)
    halves = pd.concat([whole.assign(time=whole.time / 3, status=0), whole.assign(start=whole.time / 3)])
    options = {"event": "status", "cluster": "rownames", "cov": "sandwich"}
    expected = ms.fit("time ~ karno", whole, family, **options)
    fit = ms.fit("time ~ karno", halves, family, entry="start", **options)
    np.testing.assert_allclose([fit.params, fit.se], [expected.params, expected.se], rtol=1e-6)
    assert fit.loglik == pytest.approx(expected.loglik, rel=1e-10)
    np.testing.assert_allclose(
        *(each.predict({"karno": [60]}).estimate for each in (fit, expected)), rtol=1e-6
    )


LIMITS = HERE / "cases" / "r50_tobit_limit_by_row.csv"


def test_limits_by_row_are_those_of_survreg():
    fit = ms.fit("y ~ x", LIMITS, "tobit", left="limit")
    assert fit.params["x"] == pytest.approx(0.6190449, rel=1e-5)
    shifted = ms.fit("I(limit - y) ~ x", LIMITS, "tobit", right=0, offset="limit")
    np.testing.assert_allclose([fit.params * [-1, -1, 1], fit.se], [shifted.params, shifted.se], rtol=1e-6)
    data = pd.read_csv(LIMITS)
    np.testing.assert_allclose(
        fit.predict(data[["x", "limit"]]).estimate, data.limit - shifted.predict().estimate
    )
    np.testing.assert_allclose(ms.bootstrap(fit, 100, method="model").se, fit.classical_se, rtol=0.25)


def test_values_that_miss_their_own_limits_by_rounding_are_refused():
    with pytest.raises(ms.DataError, match="very near its limit"):
        ms.fit("y ~ x", LIMITS, "tobit", left="limit * (1 - 1e-9)")


SHARES = HERE / "cases" / "r44_fractional_response.csv"


def test_shares_with_zeros_and_ones_are_those_of_quasibinomial():
    fit = ms.fit("p ~ x", SHARES, "logit")
    assert fit.params["x"] == pytest.approx(1.100013, rel=1e-5)
    assert "a share, so this is a quasi-likelihood" in " ".join(fit.notes)
    with pytest.raises(ms.InferenceError, match="quasi-likelihood"):
        ms.compare(fit, ms.fit("p ~ x", SHARES, "probit"))
    with pytest.raises(ms.MisspecError, match="not whole"):
        ms.bootstrap(fit, method="model")


@pytest.mark.parametrize("family", ["logit", "probit", "cloglog"])
def test_a_share_is_an_event_and_a_miss_with_those_weights(family):
    data = pd.read_csv(SHARES).reset_index(names="id")
    both = pd.concat([data.assign(y=1, w=data.p), data.assign(y=0, w=1 - data.p)])
    expected = ms.fit("y ~ x", both, family, weights="w", cluster="id", cov="sandwich")
    fit = ms.fit("p ~ x", data, family, cluster="id", cov="sandwich")
    np.testing.assert_allclose([fit.params, fit.se], [expected.params, expected.se], rtol=1e-6)


def test_shares_are_streamed_however_many_values_they_have(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=101_000), "p": rng.random(101_000)})
    data[:10].assign(p=1.0).to_parquet(tmp_path / "0.parquet")
    data[10:].to_parquet(tmp_path / "1.parquet")
    fits = (
        ms.fit("p ~ x", rows, "logit") for rows in (tmp_path, data.assign(p=data.p.mask(data.index < 10, 1)))
    )
    np.testing.assert_allclose(*(fit.params for fit in fits), rtol=1e-6)


def test_stray_and_imputed_outcomes_are_not_shares(tmp_path):
    data = pd.read_csv(SHARES).assign(y=lambda data: 1.0 * (data.p > 0.5))
    imputed = data.assign(y=data.y.mask(data.index % 5 == 0, 0.43))
    imputed[:100].to_parquet(tmp_path / "0.parquet")
    imputed[100:].to_parquet(tmp_path / "1.parquet")
    data.loc[[3, 7], "y"] = 0.1, 0.5
    for rows, count in (data, 2), (imputed, 40), (tmp_path, 40):
        with pytest.raises(ms.DataError, match=f"0 or 1 in all but {count} of the rows"):
            ms.fit("y ~ x", rows, "logit")


def test_miscoded_outcomes_are_not_shares():
    data = pd.read_csv(SHARES).assign(y=lambda data: 1.0 * (data.p > 0.5))
    expected = ms.fit("y ~ x", data, "logit")
    for coding in ("y + 1", "y / 2", "(y + 1) / 2"):
        assert ms.fit(f"I({coding}) ~ x", data, "logit").loglik == pytest.approx(expected.loglik)
    for coding in ("p + 1", "100 * p", "p - 0.01", "y + (x > 1)"):
        with pytest.raises(ms.DataError, match=r"has more, such as .* must be from 0 to 1"):
            ms.fit(f"I({coding}) ~ x", data, "logit")
