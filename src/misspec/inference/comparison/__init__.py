"""Which of several wrong models is closest to the truth, in Kullback-Leibler divergence."""

from misspec.inference.comparison.ranking import Ranking, rank
from misspec.inference.comparison.results import Comparison
from misspec.inference.comparison.vuong import compare

__all__ = ["Comparison", "Ranking", "compare", "rank"]
