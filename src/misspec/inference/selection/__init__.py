"""Which of several wrong models is closest to the truth, in Kullback-Leibler divergence."""

from misspec.inference.selection.choosing import METHODS, compare
from misspec.inference.selection.ranking import Ranking, rank
from misspec.inference.selection.results import Comparison

__all__ = ["METHODS", "Comparison", "Ranking", "compare", "rank"]
