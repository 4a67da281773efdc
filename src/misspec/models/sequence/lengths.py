"""Laws for the length m of a sequence: exponential families, log p(m) = m eta + base(m) - A(eta)."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import gammaln, log_softmax

from misspec.core.arrays import Array


class LengthLaw(ABC):
    """The parameter has shape (R, 1). `most` is the number of states open to each sequence, shape (n,)."""

    parameter: str
    description: str
    upper: float = np.inf

    @abstractmethod
    def start(self, mean: float, most: float) -> float: ...

    @abstractmethod
    def natural(self, value: Array) -> tuple[Array, Array, Array]:
        """The first three derivatives of eta in the parameter."""

    @abstractmethod
    def logpmf_and_cumulants(self, value: Array, lengths: Array, most: Array) -> tuple[Array, ...]:
        """log p(m), and the first three cumulants of m."""

    @abstractmethod
    def draw(self, value: float, most: Array, rng: np.random.Generator) -> Array: ...

    def derivatives(self, value: Array, lengths: Array, most: Array) -> list[Array]:
        """The log-likelihood, its slope, and minus its second and third derivatives."""
        logpmf, mean, variance, skew = self.logpmf_and_cumulants(value, lengths, most)
        slope, bend, twist = self.natural(value)
        excess = lengths - mean
        third = slope**3 * skew + 3 * slope * bend * variance - twist * excess
        return [logpmf, slope * excess, slope**2 * variance - bend * excess, third]


class Poisson(LengthLaw):
    parameter, description = "lambda", "Poisson length"

    def start(self, mean: float, most: float) -> float:
        return mean

    def natural(self, value: Array) -> tuple[Array, Array, Array]:
        return 1 / value, -1 / value**2, 2 / value**3

    def logpmf_and_cumulants(self, value: Array, lengths: Array, most: Array) -> tuple[Array, ...]:
        return lengths * np.log(value) - value - gammaln(lengths + 1), value, value, value

    def draw(self, value: float, most: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(value, len(most))


class TruncatedPoisson(Poisson):
    """Without repeats, a sequence cannot outlast its states."""

    description = "Poisson length cut off at the number of states"

    def logpmf_and_cumulants(self, value: Array, lengths: Array, most: Array) -> tuple[Array, ...]:
        limits, which = np.unique(most, return_inverse=True)
        table = self._logpmf(value, limits)
        mass, support = np.exp(table), np.arange(limits[-1] + 1)
        mean = mass @ support
        spread = support - mean[..., None]
        cumulants = (mean, np.vecdot(mass, spread**2), np.vecdot(mass, spread**3))
        return table[np.arange(len(value))[:, None], which, lengths], *(each[:, which] for each in cumulants)

    def draw(self, value: float, most: Array, rng: np.random.Generator) -> Array:
        lengths, limits = np.zeros(len(most), dtype=int), np.unique(most)
        for limit, mass in zip(limits, np.exp(self._logpmf(np.array([[value]]), limits)[0]), strict=True):
            lengths[most == limit] = rng.choice(len(mass), np.count_nonzero(most == limit), p=mass)
        return lengths

    @staticmethod
    def _logpmf(value: Array, limits: Array) -> Array:
        """Shape (R, limits, lengths)."""
        support = np.arange(limits[-1] + 1)
        weights = support * np.log(value) - gammaln(support + 1)
        return log_softmax(np.where(support <= limits[:, None], weights[:, None], -np.inf), axis=-1)


class Binomial(LengthLaw):
    parameter, description, upper = "p", "binomial length", 1.0

    def start(self, mean: float, most: float) -> float:
        return min(mean / most, 0.999)

    def natural(self, value: Array) -> tuple[Array, Array, Array]:
        rest = 1 - value
        return 1 / value + 1 / rest, 1 / rest**2 - 1 / value**2, 2 / value**3 + 2 / rest**3

    def logpmf_and_cumulants(self, value: Array, lengths: Array, most: Array) -> tuple[Array, ...]:
        ways = gammaln(most + 1) - gammaln(lengths + 1) - gammaln(most - lengths + 1)
        variance = most * value * (1 - value)
        logpmf = ways + lengths * np.log(value) + (most - lengths) * np.log1p(-value)
        return logpmf, most * value, variance, variance * (1 - 2 * value)

    def draw(self, value: float, most: Array, rng: np.random.Generator) -> Array:
        return rng.binomial(most, value)
