"""The one door to JAX, which is slow to import and has no build for some machines."""

import contextlib
import functools
import os
import sys
from collections.abc import Hashable
from typing import Any

from misspec.errors import SpecificationError, first_line

NO_JAX = (
    "A likelihood, family or test of your own needs JAX. Install it with: pip install jax. It has no build "
    "for Intel Macs or for Windows on ARM, so there use a built-in family, or run misspec under Linux, as "
    "in Docker or WSL."
)
"""What to do where JAX cannot be imported."""

_is_inherited = False
"""Whether this process was forked from one that had JAX, whose threads a fork does not copy."""


def _after_fork() -> None:
    global _is_inherited
    _is_inherited = "jax" in sys.modules


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)


def load_jax() -> Any:
    if _is_inherited:
        raise SpecificationError(
            "This work needs JAX, which would hang in a forked process. Make the pool without "
            'mp_context, or with multiprocessing.get_context("spawn"), or leave executor out.'
        )
    return _imported_jax()


def _imported_jax() -> Any:
    try:
        import jax
    except (ImportError, RuntimeError) as error:  # the second if jaxlib does not suit JAX or the processor
        raise SpecificationError(f"JAX cannot be loaded ({first_line(error)}). {NO_JAX}") from None
    return jax


def loaded_jax() -> Any:
    """JAX if something has imported it, and else None."""
    return _imported_jax() if sys.modules.get("jax") else None


def float64() -> contextlib.AbstractContextManager[Any]:
    """Inside the block, any use of JAX in this thread is in double precision. It does not load JAX."""
    jax = loaded_jax()
    return jax.enable_x64(True) if jax else contextlib.nullcontext()


def traces_under(key: Hashable) -> contextlib.AbstractContextManager[Any]:
    """Inside the block, JAX reuses only the traces that it made under this key. It does not load JAX."""
    return _cache_key()(key) if loaded_jax() else contextlib.nullcontext()


@functools.cache
def _cache_key() -> Any:
    return _imported_jax().make_user_context()


def is_jax_array(value: Any) -> bool:
    jax = loaded_jax()
    return jax is not None and isinstance(value, jax.Array)
