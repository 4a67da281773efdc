"""Every benchmark. Words on the command line pick only the side-by-side cases whose names contain one."""

import importlib
import sys

import fits
import procedures
import scaling
from harness import run

MODULES = [
    "fits",
    "families",
    "absorbed",
    "likelihood",
    "subjects",
    "sequence",
    "hierarchical",
    "bootstrap",
    "misspecification",
    "repair",
    "selection",
    "command",
    "streaming",
]

if __name__ == "__main__":
    run(case for name in MODULES for case in importlib.import_module(name).cases())
    if not sys.argv[1:]:
        fits.memory()
        procedures.main()
        scaling.main()
