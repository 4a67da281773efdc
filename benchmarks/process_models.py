"""Four likelihoods of the kind that modellers write, each with simulated data. No parameter has a bound."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, log_softmax, sigmoid
from jax.scipy.special import log_ndtr, logsumexp
from scipy.special import expit

TRIALS = 20
"""In each of a learner's blocks."""


def ex_gaussian(p, row):
    ratio = jnp.exp(p["log_sigma"] - p["log_tau"])
    z = (row["y"] - row["x"] @ p["b"]) * jnp.exp(-p["log_sigma"])
    return ratio**2 / 2 - z * ratio - p["log_tau"] + log_ndtr(z - ratio)


def response_times(rng, n):
    x = np.column_stack([np.ones(n), rng.normal(size=(n, 5))])
    mu = x @ [0.5, 0.05, -0.03, 0.02, 0.0, 0.04]
    return {"x": x, "y": mu + rng.normal(0, 0.05, n) + rng.exponential(0.15, n)}


def diffusion(p, row):
    """The Wiener first-passage density, by its series for short times."""
    width, start = jnp.exp(p["log_width"]), sigmoid(p["bias"])
    drift = jnp.where(row["upper"], -1, 1) * p["drift"][row["condition"]]
    start = jnp.where(row["upper"], 1 - start, start)
    time = row["rt"] - 0.22 * sigmoid(p["delay"])
    scaled, images = time / width**2, start + 2 * np.arange(-4, 5)
    series = jnp.sum(images * jnp.exp((start**2 - images**2) / (2 * scaled)))
    passage = jnp.log(series) - start**2 / (2 * scaled) - 1.5 * jnp.log(scaled) - 0.5 * np.log(2 * np.pi)
    return passage - 2 * p["log_width"] - drift * width * start - drift**2 * time / 2


def decisions(rng, n, step=0.002):
    condition = rng.integers(3, size=n)
    place, time, going = np.full(n, 0.7), np.zeros(n), np.arange(n)
    while len(going):
        place[going] += (0.3 + 0.7 * condition[going]) * step + rng.normal(0, step**0.5, len(going))
        time[going] += step
        going = going[(place[going] > 0) & (place[going] < 1.5)]
    return {"rt": time + rng.uniform(0.195, 0.205, n), "upper": place > 0, "condition": condition}


def latent_class(p, row):
    answers = log_sigmoid(p["items"]) @ row["y"] + log_sigmoid(-p["items"]) @ (1 - row["y"])
    return logsumexp(answers + log_sigmoid(jnp.array([1, -1]) * p["share"]))


def answers(rng, n):
    chances = np.array([[0.8, 0.7, 0.9, 0.6, 0.75], [0.2, 0.3, 0.35, 0.1, 0.25]])
    return {"y": 1.0 * (rng.random((n, 5)) < chances[1 * (rng.random(n) < 0.4)])}


def q_learning(p, row):
    def trial(values, event):
        choice, reward = event
        chance = log_softmax(jnp.exp(p["log_beta"]) * values + p["bias"] * np.arange(2))[choice]
        return values.at[choice].add(sigmoid(p["rate"]) * (reward - values[choice])), chance

    return jax.lax.scan(trial, jnp.full(2, 0.5), (row["choice"], row["reward"]))[1].sum()


def choices(rng, n):
    """An observation is a block of trials, so there are n trials in all."""
    blocks = np.arange(n // TRIALS)
    values, trials = np.full((len(blocks), 2), 0.5), []
    for _ in range(TRIALS):
        choice = 1 * (rng.random(len(blocks)) < expit(4 * (values[:, 1] - values[:, 0])))
        reward = 1.0 * (rng.random(len(blocks)) < 0.3 + 0.4 * choice)
        values[blocks, choice] += 0.3 * (reward - values[blocks, choice])
        trials.append((choice, reward))
    choice, reward = (np.column_stack(each) for each in zip(*trials, strict=True))
    return {"choice": choice, "reward": reward}


MODELS = {
    "ex-Gaussian": (
        ex_gaussian,
        {"b": np.array([0.4, 0, 0, 0, 0, 0]), "log_sigma": -2.3, "log_tau": -2.3},
        response_times,
    ),
    "diffusion": (diffusion, {"drift": np.ones(3), "log_width": 0.0, "bias": 0.0, "delay": 0.0}, decisions),
    "latent class": (latent_class, {"items": np.outer([1.0, -1.0], np.ones(5)), "share": 0.0}, answers),
    "Q-learning": (q_learning, {"rate": 0.0, "log_beta": 0.0, "bias": 0.0}, choices),
}
"""Each one's log-likelihood, start and simulator."""
