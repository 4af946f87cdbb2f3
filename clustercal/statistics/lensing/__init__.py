"""Weak lensing by the clusters: stacked profiles, or the mean masses fitted to them.

This file has their records, `Profiles` and `LensingMasses`, and how those are stored.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from clustercal.arrays import BoolArray, FloatArray, IntArray, is_positive_definite
from clustercal.data.samples import Nodes, fiducial_distance
from clustercal.data.storage import Edit, Points, Storage, add_bins
from clustercal.errors import InputError
from clustercal.parameters import Parameter, source_bin

if TYPE_CHECKING:
    from sacc import Sacc

    from clustercal.data import DataSet


# 4 pi G / c^2, for distances in Mpc and surface densities in Msun / pc^2.
_LENSING_CONSTANT = 6.0135e-7
# Mpc. The model's tables reach no further in.
LEAST_RADIUS = 0.01
# McClintock et al. (2019): the edges of their annuli in physical Mpc, and the Omega_m and h that
# their distances assume.
DES_RADII, DES_COSMOLOGY = np.geomspace(0.0323, 30.0, 16), (0.3, 0.7)
DELTA_SIGMA = "cluster_delta_sigma"
PC2_PER_MPC2 = 1e12  # square parsecs in a square megaparsec


@dataclass(frozen=True, eq=False)
class LensingMasses:
    """Mean masses in bins, as log10(M200m h / Msun). The ranges are indexed [row, end].

    The masses were measured for `omega_m` and change with it by `slope`; likewise, if they are
    given, for `ln_a_s`, which is ln(1e10 A_s), and `a_s_slope`. `richest` tells their catalogue
    from others, as `Survey.richest` does.
    """

    z_ranges: FloatArray
    richness_ranges: FloatArray
    log10_mass: FloatArray
    covariance: FloatArray
    omega_m: FloatArray
    slope: FloatArray
    ln_a_s: FloatArray | None = None
    a_s_slope: FloatArray | None = None
    richest: float | None = None


@dataclass(frozen=True, eq=False)
class BoostFactors:
    """By how much cluster members among the sources dilute a profile: 1 where there are none."""

    radius: FloatArray
    value: FloatArray
    covariance: FloatArray


@dataclass(frozen=True, eq=False)
class Stack:
    """The clusters behind one profile, and the sources behind them.

    One plane of sources at `source_z` has the stack's mean 1 / Sigma_crit. `calibration` is the
    measured profile over the true one, as far as that is known.
    """

    z_range: tuple[float, float]
    richness_range: tuple[float, float]
    nodes: Nodes
    source_z: float
    calibration: float = 1.0
    boost: BoostFactors | None = None


@dataclass(frozen=True, eq=False)
class ShearChecks:
    """Two signals that should be zero in each row of the profiles, with their errors.

    `cross` is DeltaSigma from shapes turned by 45 degrees, which lensing does not give.
    `about_randoms` is DeltaSigma about random points, which has been subtracted.
    """

    cross: FloatArray
    cross_error: FloatArray
    about_randoms: FloatArray
    about_randoms_error: FloatArray


@dataclass(frozen=True, eq=False)
class Noise:
    """What the analytic covariance needs to know of a survey.

    Attributes
    ----------
    shape_variance
        Each row's variance from the sources' own shapes, were no source shared by two clusters.
    clusters, randoms
        The effective numbers in each stack. With no randoms, their noise is left out.
    area
        The steradians over which the clusters lie.
    """

    shape_variance: FloatArray
    clusters: FloatArray
    area: float
    randoms: FloatArray | None = None


@dataclass(frozen=True, eq=False)
class SourceBins:
    """How the profiles depend on each source bin's shear bias m and redshift shift dz.

    Attributes
    ----------
    errors
        The widths of their Gaussian priors, for m and dz of the first bin, then the second.
    trends
        d ln DeltaSigma / dm and d ln DeltaSigma / dz, indexed [row, parameter].
    smooth
        A smooth fit to the rows, for the covariance of any parameter that a fit leaves out.
    """

    errors: FloatArray
    trends: FloatArray
    smooth: FloatArray

    @property
    def parameters(self) -> list[Parameter]:
        """Those of `errors`, in its order."""
        return [each for k in range(len(self.errors) // 2) for each in source_bin(k + 1)]


@dataclass(frozen=True, eq=False)
class Profiles:
    """Rows of DeltaSigma in Msun / pc^2, each for one of `stacks` and one annulus in Mpc.

    Both are without h, and physical unless `comoving`. They assume a flat cosmology of matter and
    a cosmological constant, with `omega_m` and `h0`. Boost factors have not been applied.
    `notes` say how the user's file was read.

    Profiles that we measured have `checks`, `sources`, and a `jackknife` covariance to compare
    with. Those that have `noise` are still waiting for their analytic covariance.
    """

    stack: IntArray
    r_min: FloatArray
    r_max: FloatArray
    delta_sigma: FloatArray
    covariance: FloatArray
    omega_m: float
    h0: float
    comoving: bool
    stacks: tuple[Stack, ...] = ()
    notes: tuple[str, ...] = ()
    checks: ShearChecks | None = None
    sources: SourceBins | None = None
    jackknife: FloatArray | None = None
    noise: Noise | None = None

    @property
    def error(self) -> FloatArray:
        """The standard deviation of each row."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def mean_z(self) -> FloatArray:
        """The mean redshift of each stack."""
        return np.array([each.nodes.weight @ each.nodes.z for each in self.stacks])

    def distance(self, z: FloatArray) -> FloatArray:
        """Return the comoving distance that the measurement assumed, in Mpc."""
        return fiducial_distance(z, self.omega_m, self.h0)

    def weight(self, z: FloatArray, source_z: ArrayLike) -> FloatArray:
        """Return how much a cluster at redshift `z` counts in its stack, up to a constant.

        Notes
        -----
        It is the number of sources in an annulus, over Sigma_crit^2. In physical units that goes
        as (1 - chi / chi_source)^2, and in comoving units it gains (1 + z)^2.
        """
        behind = 1 - self.distance(z) / self.distance(np.asarray(source_z))
        return (np.maximum(behind, 1e-3) * (1 + z) ** self.comoving) ** 2

    def weighted_nodes(self) -> list[Nodes]:
        """Return each stack's nodes, with its clusters counted as in its profile."""
        weights = [x.nodes.weight * self.weight(x.nodes.z, x.source_z) for x in self.stacks]
        pairs = zip(self.stacks, weights, strict=True)
        return [replace(stack.nodes, weight=weight / weight.sum()) for stack, weight in pairs]

    def select(self, keep: BoolArray) -> "Profiles":
        """Return some of the rows, and the stacks that they belong to."""
        stacks, number = np.unique(self.stack[keep], return_inverse=True)
        bins = self.sources
        return replace(
            self,
            stack=number,
            r_min=self.r_min[keep],
            r_max=self.r_max[keep],
            delta_sigma=self.delta_sigma[keep],
            covariance=self.covariance[np.ix_(keep, keep)],
            stacks=tuple(self.stacks[each] for each in stacks),
            checks=self.checks and ShearChecks(*(x[keep] for x in vars(self.checks).values())),
            sources=bins and SourceBins(bins.errors, bins.trends[keep], bins.smooth[keep]),
            jackknife=None if self.jackknife is None else self.jackknife[np.ix_(keep, keep)],
            noise=None,
        )


def mean_radius(r_min: FloatArray, r_max: FloatArray) -> FloatArray:
    """Return the mean radius of points that are spread evenly over the area of an annulus."""
    return 2 / 3 * (r_min**2 + r_min * r_max + r_max**2) / (r_min + r_max)


def inverse_critical_density(z: ArrayLike, lens: FloatArray, source: FloatArray) -> FloatArray:
    """Return 1 / Sigma_crit in physical pc^2 / Msun, given comoving distances in flat space."""
    return _LENSING_CONSTANT * lens * (1 - lens / source) / (1 + np.asarray(z))


def source_plane(z: float, inverse_critical: float, omega_m: float, h0: float) -> float:
    """Return the redshift, up to 10, of the sources that give a lens this 1 / Sigma_crit."""
    grid = np.geomspace(z, 10, 1000)
    chi = fiducial_distance(grid, omega_m, h0)
    return float(np.interp(inverse_critical, inverse_critical_density(z, chi[0], chi), grid))


def check_profiles(rows: Profiles, where: str) -> None:
    """Refuse profiles that would give a fit no meaning. `where` starts the message."""
    matrices = [rows.covariance, *(each.boost.covariance for each in rows.stacks if each.boost)]
    inner, outer, annuli = rows.r_min, rows.r_max, np.c_[rows.stack, rows.r_min]
    fits = all((inner >= LEAST_RADIUS) & (inner < outer) & (outer <= 200) & (outer <= 3 * inner))
    behind = all(each.z_range[1] < each.source_z <= 10 for each in rows.stacks)
    invertible = all(map(is_positive_definite, matrices))
    rules = {
        "every value must be finite": np.isfinite(rows.delta_sigma).all(),
        "each annulus must be a range within 0.01 to 200 Mpc, and at most a factor of 3 wide": fits,
        "no annulus may be repeated in a stack": len(annuli) == len(np.unique(annuli, axis=0)),
        "the sources must lie behind the clusters, at a source_z of at most 10": behind,
        "each covariance must be symmetric and positive definite": invertible,
    }
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"{where}: in the lensing profiles, {rule}. Mend the input.")


def _check(data: "DataSet", where: str) -> None:
    if data.profiles is not None:
        check_profiles(data.profiles, where)


def _profiles_to_sacc(file: "Sacc", data: "DataSet") -> Points | None:
    if (rows := data.profiles) is None:
        return None
    bins = [
        add_bins(file, f"stack_z_{k}", f"stack_rich_{k}", each.z_range, each.richness_range)
        for k, each in enumerate(rows.stacks)
    ]
    annuli, annulus = np.unique(np.c_[rows.r_min, rows.r_max], axis=0, return_inverse=True)
    for k, ends in enumerate(annuli):
        file.add_tracer("bin_radius", f"radius_{k}", *ends, mean_radius(*ends))
    tracers = [(*bins[i], f"radius_{k}") for i, k in zip(rows.stack, annulus, strict=True)]
    # DESC's type is for physical lengths.
    types = [DELTA_SIGMA + "_comoving" * rows.comoving] * len(tracers)
    value, covariance = rows.delta_sigma * PC2_PER_MPC2, rows.covariance * PC2_PER_MPC2**2
    return Points(types, tracers, value, covariance, {})


def _profiles_from_sacc(data: "DataSet", edit: Edit) -> "DataSet":
    rows = data.require("profiles").select(edit.keep)
    rows = replace(rows, delta_sigma=edit.value / PC2_PER_MPC2)
    if edit.covariance is not None:
        rows = replace(rows, covariance=edit.covariance / PC2_PER_MPC2**2)
    return replace(data, profiles=rows if edit.keep.any() else None)


def _masses_to_sacc(file: "Sacc", data: "DataSet") -> Points | None:
    if (rows := data.lensing_masses) is None:
        return None
    tracers = [
        tuple(add_bins(file, f"mass_z_{k}", f"mass_rich_{k}", *ranges))
        for k, ranges in enumerate(zip(rows.z_ranges, rows.richness_ranges, strict=True))
    ]
    types = ["cluster_mass_log10Mean"] * len(tracers)
    return Points(types, tracers, rows.log10_mass, rows.covariance, {})


def _masses_from_sacc(data: "DataSet", edit: Edit) -> "DataSet":
    rows, keep = data.require("lensing_masses"), edit.keep
    rows = replace(rows, **{name: x[keep] for name, x in vars(rows).items() if np.ndim(x)})
    covariance = rows.covariance[:, keep] if edit.covariance is None else edit.covariance
    rows = replace(rows, log10_mass=edit.value, covariance=covariance)
    return replace(data, lensing_masses=rows if keep.any() else None)


STORAGE = {
    "profiles": Storage(
        "lensing profiles",
        "Measure again with a [shear] file, or a [lensing] folder or file",
        _profiles_to_sacc,
        _profiles_from_sacc,
        check=_check,
        when_blind={
            Profiles: (
                "stack r_min r_max covariance omega_m h0 comoving stacks notes checks noise",
                "delta_sigma jackknife sources",
            ),
            Stack: ("z_range richness_range nodes source_z calibration boost", ""),
        },
    ),
    "lensing_masses": Storage(
        "lensing masses", "Set [clustercal] lensing_file", _masses_to_sacc, _masses_from_sacc
    ),
}
