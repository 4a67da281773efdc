"""Results as the plain data that JSON can hold."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from misspec.result import Result


def as_plain(value: Any) -> Any:
    """Tables become dicts of rows, and a number that is missing or infinite becomes None."""
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, pd.DataFrame):
        return {str(label): as_plain(row) for label, row in value.iterrows()}
    if isinstance(value, pd.Series | Mapping):
        return {str(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return as_plain(value.tolist())
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
