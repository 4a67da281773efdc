"""A report's methods paragraph, which cites only what the analysis used."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from misspec.errors import listing
from misspec.inference.fit import Fit
from misspec.reporting import fit as fit_view
from misspec.reporting.analysis import Analysis, Refusal, labelled
from misspec.version import __version__

REFERENCES = {
    "Bester, Conley and Hansen 2011": "Bester, C. A., Conley, T. G. and Hansen, C. B. (2011). Inference with "
    "dependent data using cluster covariance estimators. Journal of Econometrics, 165, 137-151.",
    "Binder 1983": "Binder, D. A. (1983). On the variances of asymptotically normal estimators from complex "
    "surveys. International Statistical Review, 51, 279-292.",
    "Cameron, Gelbach and Miller 2011": "Cameron, A. C., Gelbach, J. B. and Miller, D. L. (2011). Robust "
    "inference with multiway clustering. Journal of Business & Economic Statistics, 29, 238-249.",
    "Driscoll and Kraay 1998": "Driscoll, J. C. and Kraay, A. C. (1998). Consistent covariance matrix "
    "estimation with spatially dependent panel data. Review of Economics and Statistics, 80, 549-560.",
    "Efron 1982": "Efron, B. (1982). The jackknife, the bootstrap and other resampling plans. "
    "Philadelphia: SIAM.",
    "Golden 1995": "Golden, R. M. (1995). Making correct statistical inferences using a wrong probability "
    "model. Journal of Mathematical Psychology, 39, 3-20.",
    "Golden et al. 2016": "Golden, R. M., Henley, S. S., White, H. and Kashner, T. M. (2016). Generalized "
    "information matrix tests for detecting model misspecification. Econometrics, 4(4), 46.",
    "Holm 1979": "Holm, S. (1979). A simple sequentially rejective multiple test procedure. Scandinavian "
    "Journal of Statistics, 6, 65-70.",
    "Krewski and Rao 1981": "Krewski, D. and Rao, J. N. K. (1981). Inference from stratified samples: "
    "properties of the linearization, jackknife and balanced repeated replication methods. Annals of "
    "Statistics, 9, 1010-1019.",
    "MacKinnon and White 1985": "MacKinnon, J. G. and White, H. (1985). Some heteroskedasticity-consistent "
    "covariance matrix estimators with improved finite sample properties. Journal of Econometrics, 29, "
    "305-325.",
    "Newey and West 1987": "Newey, W. K. and West, K. D. (1987). A simple, positive semi-definite, "
    "heteroskedasticity and autocorrelation consistent covariance matrix. Econometrica, 55, 703-708.",
    "Rao and Wu 1988": "Rao, J. N. K. and Wu, C. F. J. (1988). Resampling inference with complex survey "
    "data. Journal of the American Statistical Association, 83, 231-241.",
    "Shi 2015": "Shi, X. (2015). A nondegenerate Vuong test. Quantitative Economics, 6, 85-121.",
    "Vuong 1989": "Vuong, Q. H. (1989). Likelihood ratio tests for model selection and non-nested "
    "hypotheses. Econometrica, 57, 307-333.",
    "White 1982": "White, H. (1982). Maximum likelihood estimation of misspecified models. "
    "Econometrica, 50, 1-25.",
}
"""The full reference for each citation that a methods paragraph may make."""
LIBRARIES = ("NumPy", "SciPy", "pandas", "formulaic", "JAX")
"""Those whose versions a report states."""


@dataclass(frozen=True)
class Methods:
    paragraph: str
    references: list[str]


def describe_methods(report: Analysis) -> Methods:
    sentences = [*_estimation(report), *_procedures(report), _software(report.seed)]
    paragraph = " ".join(sentences)
    return Methods(paragraph, [reference for key, reference in REFERENCES.items() if key in paragraph])


def _estimation(report: Analysis) -> Iterator[str]:
    fit = report.fit.parts[0]
    groups = " in each group separately" * (len(report.fit.parts) > 1)
    yield (
        f"The model ({fit.model}) was fitted to {report.fit.nobs:,} {fit.estimate.model.observations} by "
        f"maximum likelihood{groups}."
    )
    if weights := fit.sampling.weights:
        yield f"The likelihood was weighted by {weights}."
    if subset := fit.sampling.subset:
        design = " The other rows were kept in the survey's design." * (fit.sampling.strata is not None)
        yield f"It was fitted to the subset {subset}.{design}"
    described = fit.cov if groups else fit_view.errors(fit)
    if fit_view.is_robust(fit):
        yield f"Standard errors do not assume that the model is correct ({'; '.join(_sources(fit))})."
    else:
        yield "Standard errors assume that the model is correct."
    yield f"The covariance was: {described}. Intervals are not adjusted for multiple comparisons."
    if (timeline := fit.sampling.timeline) is not None and isinstance(timeline.time, str):
        yield f"The periods were those of {timeline.time}, and the scores of each period were summed."
    if report.wald:
        yield "Hypotheses were tested by Wald tests with that covariance."


def _sources(fit: Fit) -> Iterator[str]:
    yield from ("White 1982", "Golden 1995")
    if fit.sampling.strata is not None:
        yield "Krewski and Rao 1981" if fit.cov == "jackknife" else "Binder 1983"
    elif fit.cov in ("jackknife", "hc1", "hc2", "hc3"):
        yield "MacKinnon and White 1985"
    if (timeline := fit.sampling.timeline) is not None:
        yield "Bester, Conley and Hansen 2011" if timeline.lags is None else "Newey and West 1987"
        if timeline.n_periods < fit.nobs:
            yield "Driscoll and Kraay 1998"
    if fit.sampling.is_two_way:
        yield "Cameron, Gelbach and Miller 2011"


def _procedures(report: Analysis) -> Iterator[str]:
    if checks := [check for check in _done(report.check) if check.pvalue is not None]:
        yield (
            "Misspecification was tested with information matrix tests (White 1982; Golden et al. 2016). "
            f"The calibration was: {listing(dict.fromkeys(check.method for check in checks))}."
        )
    for resampled in _done(report.bootstrap)[:1]:
        source = "Efron 1982" if report.fit.parts[0].sampling.strata is None else "Rao and Wu 1988"
        yield (
            f"The large-sample covariance was compared with the bootstrap's ({source}) by their eigenspectra "
            f"(Golden 1995). The bootstrap took {resampled.n_resamples:,} {resampled.method}."
        )
    for comparison in _done(report.comparison):
        pairs = [comparison] if len(report.fits) == 2 else comparison.comparisons.values()
        tests = listing(dict.fromkeys(pair.method for pair in pairs))
        sources = "Vuong 1989" + "; Shi 2015" * ("Shi" in tests)
        yield f"Models were compared by their distance from the truth ({sources}). The method was: {tests}."
        if len(pairs) > 1:
            yield "They were ranked by TIC, and p-values adjusted over all pairs (Holm 1979)."


def _done(results: Any) -> list[Any]:
    return [result for _, result in labelled(results) if not isinstance(result, Refusal)]


def _software(seed: int) -> str:
    installed = [name for name in LIBRARIES if any(metadata.distributions(name=name))]  # JAX may not be
    versions = [f"{name} {metadata.version(name)}" for name in installed]
    return (
        f"The analysis used misspec {__version__} with Python {platform.python_version()}, "
        f"{listing(versions)}, and the random seed {seed}."
    )
