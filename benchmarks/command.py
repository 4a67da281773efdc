"""The command against the pandas and statsmodels script that does the same, each as a whole process."""

import compileall
import io
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Case, Contenders, process, run

import misspec

SCRIPT = """
import sys
import pandas as pd
import statsmodels.formula.api as smf
fit = smf.logit(sys.argv[2], pd.read_csv(sys.argv[1])).fit(cov_type="HC0", disp=0)
"""
# The summary refits the null model for its heading, so a script that leaves it out is timed as well.
PRINTS = {
    "statsmodels with summary()": "print(fit.summary())",
    "statsmodels, bare table": "print(pd.concat([fit.params, fit.bse, fit.pvalues, fit.conf_int()], axis=1))",
}
FOLDER = tempfile.TemporaryDirectory()


def simulated_file(n, k):
    path = Path(FOLDER.name, f"{n}-{k}.csv")
    if not path.exists():
        import pyarrow.csv

        rng = np.random.default_rng(0)
        data = pd.DataFrame(rng.normal(size=(n, k - 1)).round(6)).add_prefix("x")
        data["y"] = (rng.logistic(size=n) < data @ np.linspace(-0.5, 0.7, k - 1) - 0.5).astype(int)
        pyarrow.csv.write_csv(pyarrow.table(data), path)
    return path


def printed_estimates(run_process):
    """The slopes, to the digits that are printed. Our default errors are the jackknife's, so differ."""

    def read():
        rows = [line for line in io.StringIO(run_process()) if re.match(r"x\d+ +-?\d", line)]
        return np.array([row.split()[1] for row in rows], dtype=float)

    return read


def logit(n, k, *flags):
    compileall.compile_dir(Path(misspec.__file__).parent, quiet=1)  # as an installed package is
    path, formula = simulated_file(n, k), "y ~ " + " + ".join(f"x{j}" for j in range(k - 1))
    ours = process("-m", "misspec", "fit", path, formula, "--family", "logit", *flags)
    peers = {
        name: printed_estimates(process("-c", SCRIPT + line, path, formula)) for name, line in PRINTS.items()
    }
    return Contenders(printed_estimates(ours), peers, rtol=2e-3)


def cases():
    yield Case("misspec fit --no-check, 1000 rows, k = 5", lambda: logit(1000, 5, "--no-check"), "1.3x")
    yield Case("misspec fit with the check, 1000 rows, k = 5", lambda: logit(1000, 5), "1x")
    yield Case("misspec fit --no-check, 1e6 rows, k = 20", lambda: logit(10**6, 20, "--no-check"), "3x")
    yield Case("misspec fit with the check, 1e6 rows, k = 20", lambda: logit(10**6, 20))


if __name__ == "__main__":
    run(cases())
