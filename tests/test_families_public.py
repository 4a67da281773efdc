"""Families on public data and on simulated files, against values that were computed elsewhere."""

import numpy as np
import pytest
from conftest import public_data

import misspec as ms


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
