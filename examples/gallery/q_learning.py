"""Q-learning, fitted to each subject, against the same learner with a habit of repeating the last choice.

The data are simulated: 20 subjects choose between two slot machines, whose chances swap every 30 trials. They
have the habit, each to their own degree, and they lapse on one trial in twenty, so both models are wrong.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import misspec as ms


def play(rng, subject, n_trials=240):
    rate, beta, habit = rng.beta(4, 6), rng.gamma(10, 0.4), rng.normal(0.4, 0.3)
    values, last = np.full(2, 0.5), 0
    for trial in range(n_trials):
        leaning = beta * (values[1] - values[0]) + habit * last
        choice = int(rng.random() < 0.025 + 0.95 / (1 + np.exp(-leaning)))
        reward = int(rng.random() < (0.75 if choice == trial // 30 % 2 else 0.25))
        values[choice] += rate * (reward - values[choice])
        last = 2 * choice - 1
        yield subject, choice, reward


def learner(p, rows, habit):
    def trial(state, seen):
        (values, last), (choice, reward) = state, seen
        side = 2.0 * choice - 1
        loglik = jax.nn.log_sigmoid(side * (p["beta"] * (values[1] - values[0]) + habit * last))
        values += p["rate"] * (reward - values) * (jnp.arange(2) == choice)
        return (values, side), loglik

    return jax.lax.scan(trial, (jnp.full(2, 0.5), 0.0), (rows["choice"], rows["reward"]))[1]


def plain(p, rows):
    return learner(p, rows, 0.0)


def with_habit(p, rows):
    return learner(p, rows, p["habit"])


def by_subject(loglik, params):
    model = ms.Likelihood(loglik, params, series=True, response="choice", discrete=True)
    return ms.fit(model, trials, by="subject", skip_failed=True)


rng = np.random.default_rng(0)
played = [row for subject in range(1, 21) for row in play(rng, subject)]
trials = pd.DataFrame(played, columns=["subject", "choice", "reward"])

params = {"rate": ms.between(0, 1, start=0.3), "beta": ms.positive(3.0)}
each = by_subject(with_habit, params | {"habit": 0.0})
comparison = ms.compare(by_subject(plain, params), each)
mean_habit = ms.fit("habit ~ 1", each.by_group, "gaussian")
print(each, comparison, mean_habit, sep="\n\n")
