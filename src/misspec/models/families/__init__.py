"""The built-in regression families, by name."""

from misspec.errors import SpecificationError, listing, require_choice
from misspec.models.families.binary import BINOMIAL, CLOGLOG, LOGIT, PROBIT
from misspec.models.families.censored import TOBIT, WEIBULL
from misspec.models.families.continuous import BETA, GAMMA, GAUSSIAN
from misspec.models.families.counts import NEGBIN, POISSON
from misspec.models.families.family import Family, Template
from misspec.models.families.levels import MULTINOMIAL, ORDERED_LOGIT
from misspec.models.families.zeros import HURDLE_NEGBIN, HURDLE_POISSON, ZINB, ZIP

BINARY = (LOGIT, PROBIT, CLOGLOG)
_ALL: tuple[Family | Template, ...] = (
    *(GAUSSIAN, GAMMA, BETA, *BINARY, BINOMIAL),
    *(POISSON, NEGBIN, ZIP, ZINB, HURDLE_POISSON, HURDLE_NEGBIN),
    *(MULTINOMIAL, ORDERED_LOGIT, TOBIT, WEIBULL),
)
FAMILIES = {family.name: family for family in _ALL}


def find_family(family: str | Family | None) -> Family | Template:
    if isinstance(family, Family):
        return family
    if family is None:
        raise SpecificationError(f"A formula needs a family. The families are {listing(FAMILIES, most=30)}.")
    require_choice("family", family, FAMILIES)
    return FAMILIES[family]
