"""The built-in regression families, by name."""

from misspec.errors import SpecificationError, listing, suggestion
from misspec.models.families.binary import LOGIT
from misspec.models.families.continuous import GAUSSIAN
from misspec.models.families.counts import NEGBIN, POISSON
from misspec.models.families.family import Family

FAMILIES = {family.name: family for family in (GAUSSIAN, LOGIT, POISSON, NEGBIN)}
BINARY = (LOGIT,)


def find_family(family: str | Family | None) -> Family:
    if isinstance(family, Family):
        return family
    if family is None:
        raise SpecificationError(f"A formula needs a family. The families are {listing(FAMILIES, most=30)}.")
    if family not in FAMILIES:
        raise SpecificationError(f"There is no family {family!r}. {suggestion(str(family), FAMILIES)}")
    return FAMILIES[family]
