"""The named tests: the `TESTS` of every module in this folder. They import no more than NumPy.

To add a test:

1. Write a module with a tuple `TESTS` of `Test(name, function, description)`, as classical.py does. The
   function takes batches of A and B, of shape (R, k, k), and returns s with its derivatives in each.
   expansions.py has the parts.
2. Add its s at the A and B of tests/reference/gimt_functions.json to that file.
3. Run `python docs/write_tables.py`.

`gimt`, `study`, the command and the tests find it from there. The tests check its derivatives, and any
invariance that it claims.
"""

import importlib
import pkgutil

from misspec.inference.misspecification.expansions import Test

TESTS: dict[str, Test] = {
    test.name: test
    for module in pkgutil.iter_modules(__path__)
    for test in importlib.import_module(f"{__name__}.{module.name}").TESTS
}
