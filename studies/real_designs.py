"""Models of real populations. Constants are set on the first half, and the second is kept for reporting."""

import functools
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from populations import draw_rows, table

import misspec as ms


@dataclass(frozen=True, eq=False)
class Design:
    source: str
    """The package and table in Rdatasets."""
    family: str
    formula: str
    cluster: tuple[str, ...] = ()
    where: str | None = None
    options: dict = field(default_factory=dict)

    @property
    def name(self):
        ways = f" by {' and '.join(self.cluster)}" if self.cluster else ""
        return f"{self.source.split('/')[1]}, {self.family}{ways}"

    @property
    def sizes(self):
        """In rows, in clusters, or in clusters of each kind."""
        return [(50, 200, 1000), (10, 30, 100), (10, 30)][len(self.cluster)]

    @functools.cached_property
    def population(self):
        rows = table(*self.source.split("/"))
        rows = rows.query(self.where) if self.where else rows
        words = {
            *self.formula.replace("(", " ").replace(")", " ").split(),
            *self.cluster,
            *self.options.values(),
        }
        rows = rows[[name for name in rows if name in words]].dropna().reset_index(drop=True)
        return rows.astype(dict.fromkeys(rows.select_dtypes("str"), "category"))

    @functools.cached_property
    def truth(self):
        return ms.fit(self.formula, self.population, self.family, cov="hessian", **self.options)

    @functools.cached_property
    def _members(self):
        return list(self.population.groupby(self.cluster[0], observed=True).indices.values())

    def draw(self, size, rng):
        """Rows or clusters with replacement. One that is drawn twice gets two ids."""
        if not self.cluster:
            return draw_rows(self.population, size, rng)
        picks = [self._members[i] for i in rng.integers(len(self._members), size=size)]
        rows = self.population.iloc[np.concatenate(picks)]
        rows = rows.assign(id0=np.repeat(np.arange(size), list(map(len, picks))))
        if len(self.cluster) == 2:
            second = rng.choice(np.asarray(self.population[self.cluster[1]].unique()), size)
            rows = rows.merge(pd.DataFrame({self.cluster[1]: second, "id1": np.arange(size)}))
        return rows.reset_index(drop=True)

    def fit(self, size, rng):
        ids = [f"id{way}" for way in range(len(self.cluster))]
        return ms.fit(self.formula, self.draw(size, rng), self.family, cluster=ids or None, **self.options)


TUNING = [
    Design("AER/CPS1988", "gaussian", "log(wage) ~ education + experience + smsa"),
    Design("AER/NMES1988", "poisson", "visits ~ chronic + school + gender"),
    Design("AER/NMES1988", "negbin", "visits ~ chronic + school + gender"),
    Design("AER/NMES1988", "zip", "visits ~ chronic + school + gender | chronic"),
    Design("AER/SmokeBan", "logit", "smoker ~ ban + age + gender"),
    Design("carData/Wells", "logit", "switch ~ arsenic + distance + education"),
    Design("AER/DoctorVisits", "ordered_logit", "illness ~ age + income + gender"),
    Design("Ecdat/Tobacco", "tobit", "salcohol ~ lnx + age + nadults", options={"left": 0}),
    Design("ggplot2/diamonds", "gamma", "price ~ log(carat) + depth + table"),
    Design(
        "survival/flchain",
        "weibull",
        "futime ~ age + sex + kappa",
        where="futime > 0",
        options={"event": "death"},
    ),
    Design("mlmRev/Hsb82", "gaussian", "mAch ~ ses + sx + sector", ("school",)),
    Design("lme4/VerbAgg", "logit", "r2 ~ Anger + mode + situ", ("id",)),
    Design("COUNT/rwm5yr", "negbin", "docvis ~ age + female + hhninc", ("id",)),
    Design("lme4/VerbAgg", "logit", "r2 ~ Anger + mode + situ", ("id", "item")),
    Design("plm/Produc", "gaussian", "log(gsp) ~ log(pc) + log(emp) + unemp", ("state", "year")),
]
REPORTING = [
    Design("carData/SLID", "gaussian", "log(wages) ~ education + age + sex"),
    Design("Ecdat/Computers", "gamma", "price ~ speed + ram + cd"),
    Design("AER/HealthInsurance", "probit", "insurance ~ age + married + family"),
    Design("wooldridge/k401ksubs", "logit", "e401k ~ inc + age + marr"),
    Design("AER/GSS7402", "poisson", "kids ~ education + age + siblings"),
    Design("Ecdat/DoctorContacts", "negbin", "mdu ~ lc + ndisease + age"),
    Design("wooldridge/fertil2", "hurdle_poisson", "children ~ educ + age + urban | age"),
    Design("psych/bfi", "ordered_logit", "N1 ~ age + gender + N2"),
    Design("Ecdat/Workinghours", "tobit", "hours ~ age + education + child5", options={"left": 0}),
    Design("Ecdat/UnempDur", "weibull", "spell ~ age + ui + logwage", options={"event": "censor1"}),
    Design("mlmRev/Chem97", "gaussian", "score ~ gcsescore + gender + age", ("lea",)),
    Design("mlmRev/egsingle", "gaussian", "math ~ year + female + lowinc", ("schoolid",)),
    Design("plm/Males", "gaussian", "wage ~ exper + school + married", ("nr",)),
    Design("carData/KosteckiDillon", "logit", "headache ~ age + airq + time", ("id",)),
    Design("lme4/InstEval", "ordered_logit", "y ~ studage + lectage + service", ("d",)),
    Design("plm/Cigar", "gaussian", "log(sales) ~ log(price) + log(ndi)", ("state", "year")),
    Design("plm/SumHes", "gaussian", "sr ~ log(gdp) + log(pop)", ("country", "year")),
]
