"""A planned survey, and the observables by which it may bin its clusters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.halos.mass_function import Multiplicity
from clustercal.halos.table import HaloTable
from clustercal.selection.assembly_bias import SecondarySeries
from clustercal.selection.richness import (
    LogNormal,
    ObservedMassModel,
    log_observed_mass,
    log_richness,
)

Values = Mapping[str, float]


@dataclass(frozen=True)
class Observable:
    """A distribution at fixed mass, given named parameters; `variance` names its scatter's."""

    distribution: Callable[[HaloTable, Values], LogNormal]
    variance: str


def _observed_mass(table: HaloTable, values: Values) -> LogNormal:
    model = ObservedMassModel(
        values["ln_m_bias"],
        np.sqrt(values["var_ln_m"]),
        values.get("bias_evolution", 0.0),
        values.get("scatter_evolution", 0.0),
    )
    return log_observed_mass(table, model)


def _richness(table: HaloTable, values: Values) -> LogNormal:
    scatter = np.sqrt(values["var_ln_richness"])
    model = (values["ln_richness"], values["mass_slope"], values["z_slope"], scatter)
    return log_richness(table, *model)


OBSERVED_MASS = Observable(_observed_mass, "var_ln_m")
RICHNESS = Observable(_richness, "var_ln_richness")


@dataclass(frozen=True)
class WthetaSettings:
    """The section [wtheta]. Its angular bins are given as in a measurement's [bins].

    `sigma_z` is the photo-z error over 1 + z, and `halo_bias_error` the prior width of b_scaling.
    """

    sigma_z: float
    theta_max: tuple[float, ...]
    theta_min: tuple[float, ...] = ()
    r_min: float | None = None
    n_theta: int = 4
    halo_bias_error: float = 0.06


@dataclass(frozen=True, eq=False)
class Survey:
    """The cells and bins of a survey, and the true model of its clusters. Areas are steradians.

    `values` are the observable's parameters, and `r` its correlation with the secondary property.
    `priors` holds Gaussian widths by parameter; a width of 0 fixes the parameter.
    """

    name: str
    area: float
    cell_area: float
    z_edges: FloatArray
    ln_edges: FloatArray
    observable: Observable
    values: Values
    r: float
    multiplicity: Multiplicity
    halo_bias: Callable[[FloatArray], FloatArray]
    secondary: SecondarySeries
    priors: Values
    wtheta: WthetaSettings | None

    @property
    def cells(self) -> float:
        """The number of cells in each slice."""
        return self.area / self.cell_area

    @property
    def scatter(self) -> float:
        """The intrinsic scatter of the observable's logarithm."""
        return float(np.sqrt(self.values[self.observable.variance]))

    def with_scatter(self, scatter: float) -> "Survey":
        """Return the same survey with another scatter."""
        return replace(self, values={**self.values, self.observable.variance: scatter**2})
