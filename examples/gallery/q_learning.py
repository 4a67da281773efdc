"""Q-learning, fitted to each subject, against the same learner with a habit of repeating the last choice.

The data are simulated: 30 subjects choose between two slot machines, new in each block. They have the
habit, each to their own degree, and they lapse on one trial in twenty, so both models are wrong.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import misspec as ms


def play(rng, subject, n_blocks=20, n_trials=15):
    rate, beta, habit = rng.beta(4, 6), rng.gamma(10, 0.4), rng.normal(0.5, 0.3)
    for block in range(n_blocks):
        chances, values, last = rng.uniform(0.1, 0.9, 2), np.full(2, 0.5), 0
        for _ in range(n_trials):
            leaning = beta * (values[1] - values[0]) + habit * last
            choice = int(rng.random() < 0.025 + 0.95 / (1 + np.exp(-leaning)))
            reward = int(rng.random() < chances[choice])
            values[choice] += rate * (reward - values[choice])
            last = 2 * choice - 1
            yield subject, f"{subject}-{block}", choice, reward


def learner(p, rows, habit):
    def trial(state, seen):
        (values, last), (choice, reward) = state, seen
        side = 2.0 * choice - 1
        loglik = jax.nn.log_sigmoid(side * (p["beta"] * (values[1] - values[0]) + habit * last))
        values += p["rate"] * (reward - values) * (jnp.arange(2) == choice)
        return (values, side), loglik

    return jax.lax.scan(trial, (jnp.full(2, 0.5), 0.0), (rows["choice"], rows["reward"]))[1].sum()


def plain(p, rows):
    return learner(p, rows, 0.0)


def with_habit(p, rows):
    return learner(p, rows, p["habit"])


rng = np.random.default_rng(0)
rows = [row for subject in range(1, 31) for row in play(rng, subject)]
trials = pd.DataFrame(rows, columns=["subject", "block", "choice", "reward"])

params = {"rate": ms.between(0, 1, start=0.3), "beta": ms.positive(3.0)}
models = (
    ms.Likelihood(plain, params, group="block"),
    ms.Likelihood(with_habit, params | {"habit": 0.0}, group="block"),
)
simple, each = (ms.fit(model, trials, by="subject", skip_failed=True) for model in models)
comparison = ms.compare(simple, each)
mean_habit = ms.fit("habit ~ 1", each.by_group, "gaussian")
print(each, comparison, mean_habit, sep="\n\n")
