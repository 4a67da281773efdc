"""The README's picture: a Poisson model of doctor visits, whose classical errors are far too small."""

from pathlib import Path

import matplotlib.pyplot as plt

import misspec as ms

HERE = Path(__file__).parent

fit = ms.fit("mdvis ~ lncoins + idp + physlm + disea", HERE / "randhie.csv", family="poisson")
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
fit.plot(left)
ms.bootstrap(fit).plot(right)
figure.savefig(HERE.parent / "docs" / "images" / "randhie.png", dpi=110)
