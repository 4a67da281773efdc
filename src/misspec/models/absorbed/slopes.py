"""Make the columns of slopes by level orthogonal within each level, so that their products keep their digits.

A year such as 2010 is otherwise nearly a multiple of the intercept's column.
"""

from misspec.core.arrays import Array
from misspec.core.tolerances import ABSORBED_PIVOT
from misspec.models.absorbed.groupings import spread
from misspec.models.absorbed.profile import Layout, Panel, Panels
from misspec.models.absorbed.tallies import Tallies


def with_orthogonal_slopes(panels: Panels) -> Panels:
    layout, sample = panels.panel_of, panels.sample
    for j, n_levels, n_slopes in layout.factors:
        for m in range(n_slopes):
            earlier = Panels(sample, Layout(layout.family, ((j, n_levels, m),)))
            sample = _with_residual(earlier, f"levels{j} slope{m}", f"levels{j} basis{m}").sample
    return Panels(sample, layout)


def _with_residual(earlier: Panels, source: str, name: str) -> Panels:
    """It is zero in a level where only rounding is left."""
    equations, sums = earlier.regression(
        lambda panel: (panel.weights, [panel.weights * panel.block.columns[source]])
    )
    coefficients = equations.solved(sums)[0][0]

    def residual(panel: Panel) -> Array:
        return panel.block.columns[source] - spread(panel.groupings, coefficients)

    def squares(panel: Panel) -> Tallies:
        return panel.groupings[0].tallies([panel.block.columns[source] ** 2, residual(panel) ** 2])

    before, after = earlier.total(squares).dense()
    varies = after > ABSORBED_PIVOT**2 * before
    return earlier.with_columns(lambda panel: {name: residual(panel) * panel.groupings[0].of_rows(varies)})
