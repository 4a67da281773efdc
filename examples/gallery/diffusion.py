"""The diffusion model of two-choice decisions, with a drift for each condition.

The data are simulated. The drift also varies from trial to trial, which the model leaves out.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import misspec as ms

CONDITIONS = ["easy", "hard"]
TERMS = np.arange(-8, 9)


def diffusion(p, row):
    """The density of the first passage through a boundary, from halfway, as a sum over reflections."""
    drift = jnp.where(row["correct"], 1, -1) * p["drift"][row["condition"].code]
    time, distances = row["rt"] - p["delay"], p["width"] * (0.5 + 2 * TERMS)
    direct = p["width"] ** 2 / 4
    series = jnp.sum(distances * jnp.exp((direct - distances**2) / (2 * time)))
    passage = jnp.log(series / jnp.sqrt(2 * jnp.pi * time**3)) - direct / (2 * time)
    return passage + drift * p["width"] / 2 - drift**2 * time / 2


rng, n, step = np.random.default_rng(0), 2000, 0.001
condition = rng.choice(CONDITIONS, n)
drifts = rng.normal(np.where(condition == "easy", 2.0, 0.7), 1.0)
evidence, steps = np.zeros((2, n))
while (is_going := np.abs(evidence) < 0.7).any():
    evidence += is_going * rng.normal(drifts * step, step**0.5)
    steps += is_going
trials = pd.DataFrame({"condition": condition, "correct": evidence > 0, "rt": 0.3 + step * steps})

params = {
    "drift": pd.Series(1.0, CONDITIONS),
    "width": ms.positive(),
    "delay": ms.between(0, trials.rt.min()),
}
fit = ms.fit(ms.Likelihood(diffusion, params), trials)
print(fit)
print(ms.wald(fit, "drift[easy] = drift[hard]"))
