"""A planned survey, and the observables by which it may bin its clusters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.halos.mass_function import HaloTable, Multiplicity
from clustercal.parameters import Parameter
from clustercal.selection.assembly_bias import SecondarySeries
from clustercal.selection.richness import (
    Observable,
    ObservedMassModel,
    RichnessModel,
    log_observed_mass,
)

Values = Mapping[str, float]
SCATTER_RANGE = (0.025, 1.5)
_LIMITS = {"ln_m_bias": (-2.0, 2.0), "scatter": SCATTER_RANGE}
OBSERVED_MASS = RichnessModel(
    tuple(
        Parameter("observed_mass", name, name, "", default, _LIMITS.get(name, (-3, 3)), "")
        for name, default in vars(ObservedMassModel()).items()
    ),
    lambda table, *values: log_observed_mass(table, ObservedMassModel(*values)),
)


@dataclass(frozen=True, eq=False)
class Survey:
    """The cells and bins of a survey, and the true model of its clusters. Areas are steradians.

    `values` are the observable's parameters, with any scatter squared and named `variance`, as in
    Wu, Rozo & Wechsler (2008). `r` is its correlation with the secondary property. `priors` holds
    Gaussian widths by parameter; a width of 0 fixes the parameter.
    """

    name: str
    area: float
    cell_area: float
    z_edges: FloatArray
    ln_edges: FloatArray
    observable: RichnessModel
    values: Values
    variance: str
    r: float
    multiplicity: Multiplicity
    halo_bias: str
    secondary: SecondarySeries
    priors: Values
    wtheta: Mapping[str, Any] | None

    @property
    def cells(self) -> float:
        """The number of cells in each slice."""
        return self.area / self.cell_area

    @property
    def z_middle(self) -> FloatArray:
        """The middle of each slice."""
        return (self.z_edges[1:] + self.z_edges[:-1]) / 2

    def distribution(self, table: HaloTable, values: Values) -> Observable:
        """Return the observable's distribution on the nodes of a table."""
        values = {**values, "scatter": np.sqrt(values.get(self.variance, 0.0))}
        parameters, distribution = self.observable.parameters, self.observable.distribution
        return distribution(table, *(values.get(each.name, each.default) for each in parameters))
