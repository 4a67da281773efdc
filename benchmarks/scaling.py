"""How much more time and memory ten times the rows, clusters or resamples take. The target is at most 12."""

import functools

from harness import duration, peak_megabytes, row, timed
from procedures import regressions

import misspec as ms


def fitting(*shape):
    own = regressions("logit", *shape)[0]
    return lambda: own().conf_int()


def after_fitting(procedure, *shape):
    return functools.partial(procedure, *(fit() for fit in regressions("logit", *shape)))


def check(fit, rival):
    return ms.check(fit)


def bootstrap(count):
    return lambda fit, rival: ms.bootstrap(fit, count).se


JOBS = {
    "fit, from 200,000 rows": lambda times: fitting(200_000 * times, 20),
    "fit, from 10,000 clusters of 10": lambda times: fitting(100_000 * times, 10, 10_000 * times),
    "fit with 200 dummies, from 100,000 rows": lambda times: fitting(100_000 * times, 5, None, 200),
    "check, from 100,000 rows": lambda times: after_fitting(check, 100_000 * times, 20),
    "compare, from 200,000 rows": lambda times: after_fitting(ms.compare, 200_000 * times, 20),
    "bootstrap, from 20,000 rows": lambda times: after_fitting(bootstrap(200), 20_000 * times, 10),
    "bootstrap, from 1,000 resamples": lambda times: after_fitting(bootstrap(1000 * times), 5000, 10),
}


def main():
    row("logit, ten times the size", "smaller", "time ratio", "memory ratio", is_header=True)
    for name, job in JOBS.items():
        small, large = ((timed(work)[2], peak_megabytes(work)) for work in map(job, (1, 10)))
        row(
            name, duration(small[0]), *(f"{more / less:.1f}" for less, more in zip(small, large, strict=True))
        )


if __name__ == "__main__":
    main()
