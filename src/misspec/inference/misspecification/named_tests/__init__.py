"""The named tests: the `TESTS` of every module in this folder. They import no more than NumPy."""

import importlib
import pkgutil

from misspec.inference.misspecification.expansions import Test

TESTS: dict[str, Test] = {
    test.name: test
    for module in pkgutil.iter_modules(__path__)
    for test in importlib.import_module(f"{__name__}.{module.name}").TESTS
}
