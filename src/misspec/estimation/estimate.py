"""The maximum likelihood estimate, once it is known to exist, be identified and be interior."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.capabilities import AbsorbsEffects, HasRemarks, HasSearchForm, Reduced
from misspec.core.matrices import is_invertible, scaled_inverse, triangular_inverse, unit_scale
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.core.tolerances import CONFIRMED_DECREMENT
from misspec.errors import IdentificationError, InferenceError
from misspec.estimation.existence import diagnose
from misspec.estimation.kinks import kink_notes
from misspec.estimation.loglik_scale import LoglikUnits
from misspec.estimation.newton import Ascent, Status, search_from
from misspec.estimation.quasi_newton import quasi_newton
from misspec.estimation.scales import scale_parameters
from misspec.estimation.score_products import score_products
from misspec.estimation.search_form import decrement, located
from misspec.estimation.sums import Sums, loglik_sums, total_loglik
from misspec.estimation.warm_start import warm_start


@dataclass(frozen=True, eq=False)
class Estimate:
    """Everything is in the model's working basis, and is a sum over units with weights of mean 1."""

    model: Model
    sample: Sample
    theta: Array
    loglik: float
    hessian: Array
    """Minus the second derivative of `loglik`: n A."""
    boundary: Mapping[str, float] = field(default_factory=dict)
    """The parameters that reached a bound, which `model` holds there and leaves out of theta."""
    notes: tuple[str, ...] = ()
    unreduced: Model | None = None
    """What `model` was reduced from, if any parameter reached a bound."""
    unit: float = 1.0
    """Of the log-likelihood: near 1, unless it is a quasi-likelihood or has large weights."""
    given: Sample | None = None
    """If rows were dropped because absorbed effects fit them exactly, the sample that had them."""

    @property
    def specified(self) -> Model:
        return self.unreduced or self.model

    @property
    def names(self) -> tuple[str, ...]:
        """Of all the user's parameters, free or held."""
        return self.specified.names

    @functools.cached_property
    def is_held(self) -> Array:
        free = set(self.model.names)
        return np.array([name not in free for name in self.names])

    @functools.cached_property
    def basis(self) -> Array:
        """The gradients of all the user's parameters in theta. A held one's is zero."""
        if self.unreduced is None:
            return self.model.basis
        basis = np.zeros((len(self.names), len(self.theta)))
        basis[~self.is_held] = self.model.basis
        return basis

    @property
    def bounds(self) -> Array:
        """The lower and upper bounds of all the user's parameters, shape (2, k)."""
        bounds = np.repeat([[-np.inf], [np.inf]], len(self.names), axis=1)
        if self.model.bounds is not None:  # the basis only rescales a parameter that has one
            own = np.stack(self.model.bounds)
            bounds[:, ~self.is_held] = own * np.where(np.isfinite(own), self.model.basis.diagonal(), 1.0)
        return bounds

    def params_at(self, theta: Array) -> Array:
        """All the user's parameters. One that has no meaning once another is on its bound is NaN."""
        held = [self.boundary.get(name, np.nan) for name in self.names]
        return np.where(self.is_held, held, theta @ self.basis.T)

    @functools.cached_property
    def inverse_hessian(self) -> Array:
        return scaled_inverse(self.hessian)

    @functools.cached_property
    def inverse_root(self) -> Array:
        """L with L L' = `inverse_hessian`. In the basis L, the Hessian is the identity and units drop out."""
        scale = unit_scale(self.hessian)
        triangle: Array = np.linalg.cholesky(self.hessian * np.outer(scale, scale))
        return scale[:, None] * triangular_inverse(triangle).T

    @functools.cached_property
    def root(self) -> Array:
        """R with R R' = `hessian`. A move d in theta is d R in the basis of `inverse_root`."""
        return self.hessian @ self.inverse_root

    @functools.cached_property
    def outer(self) -> Array:
        """The sum over units of g g': n B."""
        return score_products(self.model, self.sample, self.theta[None])[0]

    @functools.cached_property
    def scales(self) -> list[int]:
        return scale_parameters(self.model, self.sample, self.theta, self.hessian)

    @functools.cached_property
    def absorbing(self) -> AbsorbsEffects | None:
        """The model, if it has absorbed effects."""
        return self.model if isinstance(self.model, AbsorbsEffects) else None

    @property
    def n_absorbed(self) -> int:
        return self.absorbing.n_effects if self.absorbing else 0

    def sums_at(self, theta: Array) -> Sums:
        """Those of the same rows at one other theta."""
        if self.absorbing and (moved := self.absorbing.moved(theta, self.sample)):
            return loglik_sums(moved.model, moved.sample, theta[None], block_rows=self.model.hints.block_rows)
        return loglik_sums(self.model, self.sample, theta[None])

    def require_no_absorbed(self, procedure: str, remedy: str) -> None:
        if self.absorbing:
            raise InferenceError(f"{procedure} cannot allow for absorbed effects. {remedy}")

    @functools.cached_property
    def leave_out_sample(self) -> Sample:
        """The sample whose blocks `leave_out_terms` takes."""
        if self.absorbing:
            return self.absorbing.for_leaving_out(self.sample, self.inverse_hessian)
        return self.sample

    def leave_out_terms(self, block: Block) -> Terms:
        """The terms for a Newton step that leaves a unit out. A scale's step must not disturb the others'."""
        if self.absorbing:
            terms = self.absorbing.leave_out_terms(block)
        elif isinstance(self.model, HasSearchForm):
            terms = self.model.centred_terms(self.theta, block)
        else:
            terms = self.model.evaluate(self.theta[None], block)
        return terms.uncoupled(self.scales) if self.scales else terms

    @property
    def row_unit(self) -> float:
        """`unit` for one observation, as if rows were not repeated."""
        return self.unit * self.sample.n_rows / self.sample.nobs

    @property
    def penalty(self) -> float:
        """tr(A^-1 B), which is near k if the model is right."""
        return float(np.sum(self.inverse_hessian * self.outer))


def estimate(model: Model, sample: Sample, start: Array | None = None) -> Estimate:
    """Maximise the likelihood, or raise an `EstimationError` that names the parameters or rows at fault."""
    if sample.nobs <= len(model.names):
        raise IdentificationError(
            f"The model has {len(model.names):,} parameters but only {sample.nobs:,} {model.observations}. "
            "Standard errors need more observations than parameters, so simplify the model or add data."
        )
    if isinstance(model, AbsorbsEffects):
        return _profiled(model, sample)
    if not isinstance(model, HasSearchForm):
        return _climbed(model, sample, start)
    return _searched(model, sample, start, is_hasty=sample.n_rows > (model.hints.pilot_rows or 0))


def _searched(model: HasSearchForm, sample: Sample, start: Array | None, is_hasty: bool) -> Estimate:
    whole, reduced, theta = located(model, sample, start, is_hasty)
    rest = whole if reduced is None else reduced.model
    if theta is None:
        found = estimate(rest, sample)
    else:
        assert isinstance(rest, HasSearchForm)
        known = rest.remembered(theta, sample)
        sums = loglik_sums(rest, known, theta[None])
        is_curved = is_invertible(sums.hessian)[0]
        if is_hasty and not (is_curved and decrement(sums) < CONFIRMED_DECREMENT):
            return _searched(model, sample, start, is_hasty=False)
        found = Estimate(rest, known, theta, float(sums.loglik[0]), sums.hessian[0])
        if not is_curved:
            found = _climbed(rest, known, theta)  # which says why
    return found if reduced is None else _at_boundary(whole, reduced, found)


def _at_boundary(model: Model, reduced: Reduced, rest: Estimate) -> Estimate:
    boundary = {**reduced.boundary, **rest.boundary}
    return replace(rest, boundary=boundary, notes=(reduced.note, *rest.notes), unreduced=model)


def _climbed(model: Model, sample: Sample, start: Array | None) -> Estimate:
    if not model.names:  # all are held on their bounds
        loglik = float(total_loglik(model, sample, np.empty((1, 0)))[0])
        return Estimate(model, sample, np.empty(0), loglik, np.empty((0, 0)))
    with np.errstate(all="ignore"):
        first = model.start(sample) if start is None else start
        others = model.hints.other_starts(first, sample) if start is None else []
        near = warm_start(model, sample, first, others)
        ascent = search_from(model, sample, near)
        if ascent.status[0] != Status.CONVERGED and model.hints.has_costly_hessian and near is not first:
            ascent = search_from(model, sample, first)  # BFGS may have leapt onto a mixture's spike
        if ascent.status[0] in (Status.SEARCHING, Status.STUCK) and sample.fits_in_memory:
            # Where the surface is nearly flat, a step can leap to where a formula is all rounding.
            again = search_from(model, sample, quasi_newton(model, sample, first))
            ascent = again if again.status[0] == Status.CONVERGED else ascent
    return estimate_at(model, sample, first, ascent)


def _profiled(absorbing: AbsorbsEffects, rows: Sample) -> Estimate:
    found = absorbing.profile(rows)
    model, sample, theta, notes = found.model, found.sample, found.theta, found.notes
    sums = loglik_sums(model, sample, theta[None], block_rows=model.hints.block_rows)
    unit = float(LoglikUnits(model, sample).typical(sums.magnitude, sums.magnitude)[0])
    loglik, given = float(sums.loglik[0]), rows if sample.n_rows < rows.n_rows else None
    return Estimate(model, sample, theta, loglik, sums.hessian[0], notes=notes, unit=unit, given=given)


def estimate_at(
    model: Model, sample: Sample, first: Array, ascent: Ascent, outer: Array | None = None
) -> Estimate:
    """The estimate where a search from `first` has ended, if there is one. `outer` is as for `diagnose`."""
    if reduced := diagnose(model, sample, first, ascent, outer):
        return _at_boundary(model, reduced, estimate(reduced.model, sample))
    hessian = ascent.sums.hessian[0]
    notes = model.remarks(hessian, sample.nobs) if isinstance(model, HasRemarks) else ()
    loglik, unit = float(ascent.sums.loglik[0]), float(ascent.unit[0])
    found = Estimate(model, sample, ascent.theta[0], loglik, hessian, notes=notes, unit=unit)
    if outer is not None and not sample.sampling.clusters:
        vars(found)["outer"] = outer  # so that the cached property takes no pass of its own
    if ascent.is_on_kink[0]:
        return replace(found, notes=(*notes, *kink_notes(model, sample, found.theta, hessian, unit)))
    return found
