"""Read stacked lensing profiles: DES Y1's folder, a plain table, or SACC as DESC writes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import scipy  # loads scipy.spatial, which is slow to import, on first use
from scipy.linalg import block_diag

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.columns import plain, row_list, sentinels
from clustercal.catalogs.sources import ShearFiles
from clustercal.catalogs.tables import NumberTable, file_format, read_matrix, reading
from clustercal.counting.points import Points, random_keys, unit_vectors
from clustercal.counting.samples import bin_index, unrounded_edges
from clustercal.data import Nodes, make_nodes, sacc_file
from clustercal.errors import InputError
from clustercal.statistics.lensing import (
    DELTA_SIGMA,
    DES_COSMOLOGY,
    DES_RADII,
    LEAST_RADIUS,
    BoostFactors,
    Noise,
    Profiles,
    Stack,
    check_profiles,
    inverse_critical_density,
    mean_radius,
    source_plane,
)

MAX_PROFILE_ROWS = 1000  # over five times DES Y1's
_FRAMES = ("physical", "comoving")
_BOOST_NAMES = ("boost", "boost_factor", "boost_factors")
# Where a fit for the cluster members stops at none, it leaves a factor of 1 and an error of ~0.
_NO_BOOST_ERROR = 1e-6
_NO_BOOST = "No boost factors: DeltaSigma is taken as corrected for members among the sources"
# Lensing codes' names for shear and photo-z biases, responses, dilution and random points' signal.
_CORRECTIONS = (
    r"bias|respons|dilut|contam|rand|corr|sys|multiplicative|^(1\W*|one_plus_|mean_)?[bkm](_|$)"
    r"|^f_?(cl|mem)|^2r$|^ds_r$"
)
# TXPipe's steps in ln R between mean radii differ by a few percent, from the sources' noise.
_EVEN_STEPS = 0.2
# The density of clusters is measured between these angles, in radians, where they hardly cluster.
_NEIGHBOURHOOD = np.radians([1.0, 2.0])
_MOST_NEIGHBOURS = 20_000  # clusters among which those are counted; more would only take longer
MAX_ANNULI = 50  # in one profile

# McClintock et al. (2019). Their richness bins count from 0, and l3 is the first above 20.
_DES_Z = (0.2, 0.35, 0.5, 0.65)
_DES_RICHNESS = (20.0, 30.0, 45.0, 60.0, np.inf)
_DES_PREFIX = "full-unblind-v2-mcal-zmix_y1"


@dataclass(frozen=True)
class LensingFiles:
    """The section [lensing]: the annuli in which to stack [shear], or profiles that are stacked.

    For stacked profiles, a config with only [clusters], [lensing] and [output] needs no randoms,
    and its stacks become the samples. A SACC file that has counts needs no [clusters] either.

    **A table** has up to 1,000 rows, with the columns `z_min`, `z_max`, `richness_min`,
    `richness_max`, `r_min_physical_mpc`, `r_max_physical_mpc`, `delta_sigma_physical_msun_pc2` and
    `error`. The names may have `comoving`, `mpc_h` or `h_msun_pc2` instead. `boost` (or
    `boost_factor`) and `boost_error` are optional. Any other column that is named like a correction
    stops the measurement: apply it yourself, then list it in `ignore`. Rows with no value or no
    error are left out.

    With no `covariance`, a table keeps its errors and gains the analytic correlations. If beyond 8
    Mpc its errors are over 15% below the analytic ones, they are taken as shape noise, and the rest
    is added.

    **A SACC file** has `cluster_delta_sigma` or `cluster_shear`, holding DeltaSigma in Msun/Mpc^2
    or its log10. Each `bin_radius` is the annulus whose area-weighted mean radius is its `center`,
    as wide as the centers' spacing if that is even in ln R. TXPipe's `lower` and `upper` are not
    the annuli that it stacked.

    Where its counts become the samples, the clusters are taken to fill each bin evenly in z, and by
    the power of richness that the counts follow. The file's covariance is fitted whole, unless that
    of the counts is only shot noise: the model then adds sample variance. Firecrown's cosmoDC2
    example has its covariance in another order than its points, so it is refused unless you give
    that of the profiles as `covariance`.

    **DES Y1's folder** has these files, from these GitHub repositories:

    - `*_profile.dat` and `SAC_*.txt`, from `estevesjh/y3_cluster_cpp`;
    - `*_boost.dat` and `*_boost_cov.dat`, from `hywu/cluster-lensing-cov`;
    - `Y1_meanz.txt`, `Y1_deltap1.txt` and `sigma_crit_inv.txt`, from
      `tmcclintock/DES_Y1_WL_Analysis`.
    """

    folder: Path | None = None
    """The stacks as DES Y1 released them. It needs no other key."""
    file: Path | None = None
    """A table, or a SACC file as TXPipe or Firecrown writes it."""
    covariance: Path | None = None
    """A text or .npy matrix of the file's profiles, in its order and units, in place of its own
    errors. Without one, the correlations between a table's rows are analytic."""
    omega_m: float | None = None
    """The matter density that the distances assume. With [shear] it may be unset, for 0.3."""
    h0: float | None = None
    """The same for h, with 0.7."""
    source_z: tuple[float, ...] = ()
    """With a file: the redshift of a plane of sources with the stacks' mean 1 / Sigma_crit. One, or
    one for each slice. With [shear]: one redshift for all sources, if they have no other."""
    sacc_radii: Literal["physical_mpc"] | None = None
    """With SACC, which does not save their unit: `physical_mpc`, the only one taken."""
    sacc_annuli: Literal["center", "edges"] = "center"
    """With SACC: `center` takes each bin's center as the mean radius of its sources, as DESC's
    codes do. Choose `edges` only for another code's file, whose edges are the annuli stacked."""
    sacc_values: Literal["delta_sigma", "reduced_shear"] = "delta_sigma"
    """With SACC: what its profiles are. For `reduced_shear`, source_z sets the masses' scale."""
    ignore: tuple[str, ...] = ()
    """With a table: columns that look like corrections but are not to be used, such as a boost
    factor that has been applied already."""
    r_edges: tuple[float, ...] = ()
    """With [shear]: the edges of the annuli in physical Mpc. Unset, DES's 11 from 0.2 to 30."""

    def __post_init__(self) -> None:
        if self.covariance and not self.file:
            raise InputError("[lensing] covariance goes only with a file.")
        if self.file and self.folder:
            raise InputError("[lensing] has both a folder and a file. Keep one.")
        is_stated = None not in (self.omega_m, self.h0) and self._is_plausible and self.source_z
        if self.file and not is_stated:
            raise InputError(
                "[lensing] file needs the omega_m and h0 (such as 0.3 and 0.7) that its distances "
                "assume, and source_z, the effective redshift of its sources. Set all three."
            )

    def check_for(self, shear: ShearFiles | None = None) -> None:
        """Refuse keys that would do nothing, or that do not suit the section [shear]."""
        if not (shear and shear.file):
            if shear not in (None, ShearFiles()):
                raise InputError("[shear] file is missing. Set it.")
            if self.r_edges:
                raise InputError("[lensing] r_edges goes only with [shear] file, and with [bins].")
            if not self.file and (self.source_z or (self.omega_m, self.h0) != (None, None)):
                raise InputError("[lensing] omega_m, h0 and source_z go only with a file.")
            return
        if self.file or self.folder:
            raise InputError(
                "[lensing] has stacked profiles, and [shear] would measure others. Keep one."
            )
        rising = all(LEAST_RADIUS <= a < b <= min(3 * a, 200) for a, b in pairwise(self.annuli))
        if not (rising and 1 < len(self.annuli) <= MAX_ANNULI + 1):
            raise InputError(
                f"[lensing] r_edges must be 2 to {MAX_ANNULI + 1} rising edges, from "
                f"{LEAST_RADIUS} to 200 physical Mpc, each at most 3 times the one before."
            )
        if not self._is_plausible:
            raise InputError("[lensing] omega_m must be from 0.05 to 1, and h0 from 0.2 to 1.5.")
        is_one_plane = len(self.source_z) == 1 and 0 < self.source_z[0] <= 10
        if self.source_z and (shear.z or shear.nz or not is_one_plane):
            raise InputError(
                "With [shear], [lensing] source_z is one redshift of at most 10, in place of "
                "[shear] z or nz."
            )

    @property
    def _is_plausible(self) -> bool:
        omega_m, h0 = self.assumed
        return 0.05 <= omega_m <= 1 and 0.2 <= h0 <= 1.5

    @property
    def annuli(self) -> FloatArray:
        """The edges in which to stack shears."""
        return np.array(self.r_edges, float) if self.r_edges else DES_RADII[4:]

    @property
    def assumed(self) -> tuple[float, float]:
        """The Omega_m and h of the distances."""
        omega_m, h0 = DES_COSMOLOGY
        return omega_m if self.omega_m is None else self.omega_m, h0 if self.h0 is None else self.h0


class _Rows(NamedTuple):
    """Rows in the units of `Profiles`, with NaN where the file has no number.

    `bins` holds the ends of each one's z and richness, and `boost` its factor and that one's error.
    `place` is each row's index in the file.
    """

    bins: FloatArray
    r_min: FloatArray
    r_max: FloatArray
    delta_sigma: FloatArray
    covariance: FloatArray
    boost: FloatArray
    place: IntArray
    notes: list[str]
    comoving: bool = False


def holds_sacc(path: Path) -> bool:
    """Say whether a file of profiles is SACC, and not a table."""
    with reading(path):
        return file_format(path) in ("fits", "hdf5") and sacc_file.is_sacc(path)


def read_profiles(source: LensingFiles, clusters: Catalogue) -> Profiles | None:
    """Return the profiles that the section names, if any, as stacks of these clusters."""
    if source.folder:
        profiles = _des_y1(source.folder, clusters)
    elif source.file is None:
        return None
    elif holds_sacc(source.file):
        profiles = _stacked(_sacc_rows(source.file, source), source, clusters)
        if source.sacc_values == "reduced_shear":
            profiles = _times_critical_density(profiles)
    else:
        profiles = _stacked(_table_rows(source.file, source), source, clusters)
        if not source.covariance:
            profiles = replace(profiles, noise=_noise_of_table(profiles, clusters))
    check_profiles(profiles, str(source.folder or source.file))
    return profiles


def _times_critical_density(rows: Profiles) -> Profiles:
    """Turn reduced shear into the DeltaSigma / (1 - kappa) that other stacks hold."""
    z, source = rows.mean_z, rows.distance(np.array([each.source_z for each in rows.stacks]))
    scale = 1 / inverse_critical_density(z, rows.distance(z), source)[rows.stack]
    covariance = rows.covariance * np.outer(scale, scale)
    notes = (*rows.notes, "Converted: reduced shear, by the Sigma_crit of source_z")
    return replace(rows, delta_sigma=rows.delta_sigma * scale, covariance=covariance, notes=notes)


def in_bin(clusters: Catalogue, z: tuple[float, float], richness: tuple[float, float]) -> Catalogue:
    """Return the clusters of a stack, and refuse a stack that has none."""
    inside = (bin_index(clusters["z"], z) == 0) & (bin_index(clusters["richness"], richness) == 0)
    if not inside.any():
        raise InputError(
            f"{clusters.source}: no cluster lies in the lensing stack at z = {z[0]:g} to {z[1]:g} "
            f"and richness {richness[0]:g} to {richness[1]:g}. Give the catalogue that was stacked."
        )
    return clusters.select(inside)


def effective_number(points: Catalogue) -> float:
    """Return (sum w)^2 / sum w^2: the number of equal weights that has the same shot noise."""
    weight = points["weight"].astype(float)
    return float(weight.sum() ** 2 / (weight @ weight))


def sky_area(catalogues: Sequence[Catalogue]) -> float:
    """Return the steradians over which clusters are spread, from their number of neighbours.

    Notes
    -----
    N unclustered points on an area A have N (N - 1) pi (outer^2 - inner^2) / A ordered pairs
    between two small angles. A survey's edges raise A, just as they lessen the overlap of the
    clusters' annuli.
    """
    ra, dec = (np.concatenate([each[name] for each in catalogues]) for name in ("ra", "dec"))
    points = Points(ra, dec, np.ones(len(ra)))
    some = np.argsort(random_keys(points, 0), kind="stable")[:_MOST_NEIGHBOURS]
    tree = scipy.spatial.KDTree(unit_vectors(points).T[some])
    # In a field too small for those angles, any neighbour will do.
    for inner, outer in (_NEIGHBOURHOOD, (0, _NEIGHBOURHOOD[0] / 4)):
        pairs = np.diff(tree.count_neighbors(tree, [inner, outer]))[0]
        if pairs > len(some):
            break
    area = np.pi * (outer**2 - inner**2) * len(some) * (len(some) - 1) / max(pairs, 1)
    return float(min(area or np.inf, 4 * np.pi))


def _nodes(clusters: Catalogue, z: tuple[float, float], richness: tuple[float, float]) -> Nodes:
    """Return the quadrature rule for the clusters of one stack."""
    own = in_bin(clusters, z, richness)
    return make_nodes(own["richness"], own["z"], z, own.weight)


def _des_y1(folder: Path, clusters: Catalogue) -> Profiles:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Paths are relative to the working folder.")
    mean_z, photoz, inverse_critical = (
        read_matrix(folder / f"{name}.txt", (3, 7))[:, 3:]
        for name in ("Y1_meanz", "Y1_deltap1", "sigma_crit_inv")
    )
    stacks, values, blocks, size = [], [], [], len(DES_RADII) - 1
    for (i, z), (j, richness) in product(*map(enumerate, map(pairwise, (_DES_Z, _DES_RICHNESS)))):
        name = f"l{j + 3}_z{i}"
        path = folder / f"{_DES_PREFIX}subtr_{name}_profile.dat"
        radius, value = read_matrix(path, (size, 5)).T[:2]
        if np.any((radius < DES_RADII[:-1]) | (radius > DES_RADII[1:])):
            raise InputError(f"{path}: its radii are not DES Y1's. Use [lensing] file for others.")
        values.append(value)
        blocks.append(read_matrix(folder / f"SAC_z{i}_l{j + 3}.txt", (size, size)))
        factors = _des_boost(folder, f"{_DES_PREFIX}clust_{name}_zpdf_boost")
        source_z = source_plane(mean_z[i, j], inverse_critical[i, j], *DES_COSMOLOGY)
        nodes = _nodes(clusters, z, richness)
        stacks.append(Stack(z, richness, nodes, source_z, photoz[i, j], factors))
        # The release's mean redshifts are those of its catalogue, to rounding.
        if abs((found := nodes.weight @ nodes.z) - mean_z[i, j]) > 1e-3:
            raise InputError(
                f"{clusters.source}: its clusters in the stack {name} have a mean redshift of "
                f"{found:.4f}, but those that DES stacked have {mean_z[i, j]:.4f}. Give the whole "
                "volume-limited DES Y1 redMaPPer catalogue."
            )
    number = np.repeat(np.arange(len(stacks)), size)
    r_min, r_max = (np.tile(each, len(stacks)) for each in (DES_RADII[:-1], DES_RADII[1:]))
    rows = number, r_min, r_max, np.concatenate(values), block_diag(*blocks)
    note = "Used: DES Y1's boost factors and its correction for the sources' photo-zs"
    return Profiles(*rows, *DES_COSMOLOGY, comoving=False, stacks=tuple(stacks), notes=(note,))


def _des_boost(folder: Path, stem: str) -> BoostFactors:
    radius, value, error = read_matrix(folder / f"{stem}.dat", (11, 3)).T
    covariance = read_matrix(folder / f"{stem}_cov.dat", (11, 11))
    real = error > _NO_BOOST_ERROR
    return BoostFactors(radius[real], value[real], covariance[np.ix_(real, real)])


def _measured(rows: _Rows, path: Path | None) -> _Rows:
    """Leave out the rows that no fit could use, as releases have for annuli with no sources."""
    variance = np.diag(rows.covariance)
    keep = np.isfinite(rows.delta_sigma) & np.isfinite(variance) & (variance > 0)
    keep &= rows.r_min >= LEAST_RADIUS
    fault = f"no value, no error, or no inner radius of {LEAST_RADIUS} Mpc or more"
    if not keep.any():
        raise InputError(f"{path}: every row has {fault}. Mend it.")
    if keep.all():
        return rows
    note = f"Left out, with {fault}: {row_list(np.flatnonzero(~keep))}"
    by_row = ("bins", "r_min", "r_max", "delta_sigma", "boost", "place")
    rows = rows._replace(**{name: getattr(rows, name)[keep] for name in by_row})
    return rows._replace(covariance=rows.covariance[np.ix_(keep, keep)], notes=[*rows.notes, note])


def _boost_factors(radius: FloatArray, boost: FloatArray, path: Path | None) -> BoostFactors | None:
    """Return those of a stack's factors that have an error."""
    value, error = boost.T
    if (real := np.isfinite(value + error) & (error > _NO_BOOST_ERROR)).any():
        return BoostFactors(radius[real], value[real], np.diag(error[real] ** 2))
    if np.any(abs(value - 1) > 0):
        raise InputError(f"{path}: a stack's boost factors have no errors. Give them some.")
    return None


def _stacked(rows: _Rows, source: LensingFiles, clusters: Catalogue) -> Profiles:
    all_slices = np.unique(rows.bins[:, :2], axis=0).tolist()
    if len(source.source_z) not in (1, len(all_slices)):
        raise InputError(
            f"[lensing] source_z needs one value, or one for each of {len(all_slices)} slices."
        )
    rows = _measured(rows, source.file)
    bins, number = np.unique(rows.bins, axis=0, return_inverse=True)
    slice_of = [all_slices.index(each) for each in bins[:, :2].tolist()]
    source_z = np.broadcast_to(source.source_z, len(all_slices))[slice_of].tolist()
    low, high = bins.min(axis=0), bins.max(axis=0)
    stacked = in_bin(clusters, (low[0], high[1]), (low[2], high[3]))
    for name, ends in (("z", bins[:, :2]), ("richness", bins[:, 2:])):
        ends[:] = [unrounded_edges(tuple(each), stacked[name]) for each in ends]
    radius, stacks = mean_radius(rows.r_min, rows.r_max), []
    for index, (z_min, z_max, poorest, richest) in enumerate(bins.tolist()):
        boost = _boost_factors(radius[number == index], rows.boost[number == index], source.file)
        ranges = (z_min, z_max), (poorest, richest)
        stacks.append(Stack(*ranges, _nodes(clusters, *ranges), source_z[index], 1.0, boost))
    columns = number, rows.r_min, rows.r_max, rows.delta_sigma, rows.covariance
    return Profiles(*columns, *source.assumed, rows.comoving, tuple(stacks), tuple(rows.notes))


def _noise_of_table(rows: Profiles, clusters: Catalogue) -> Noise:
    """Return the most shape noise that a table's errors allow, whatever else they include.

    Its variance goes inversely as the area of an annulus.
    """
    area, level = rows.r_max**2 - rows.r_min**2, np.full(len(rows.stacks), np.inf)
    np.minimum.at(level, rows.stack, rows.error**2 * area)
    stacked = [in_bin(clusters, each.z_range, each.richness_range) for each in rows.stacks]
    numbers = np.array([effective_number(each) for each in stacked])
    return Noise(level[rows.stack] / area, numbers, sky_area(stacked))


def _stated_unit(table: NumberTable, name: str, no_h: str, with_h: str) -> tuple[str, bool, bool]:
    """Return the one column that gives a quantity, whether it is comoving, and whether it has h."""
    known = {
        f"{name}_{frame}_{unit}": (frame == "comoving", unit == with_h)
        for frame, unit in product(_FRAMES, (no_h, with_h))
    }
    if len(found := [each for each in known if each in table.names]) != 1:
        raise InputError(
            f"{table.path}: needs one column for {name}, whose name states its unit. Call it "
            f"{', '.join(list(known)[:-1])} or {list(known)[-1]}."
        )
    return found[0], *known[found[0]]


def _table_rows(path: Path, source: LensingFiles) -> _Rows:
    table, h0 = NumberTable(path, "lensing", MAX_PROFILE_ROWS), source.h0 or 1.0
    inner, comoving, per_h = _stated_unit(table, "r_min", "mpc", "mpc_h")
    name, same_frame, times_h = _stated_unit(table, "delta_sigma", "msun_pc2", "h_msun_pc2")
    if comoving != same_frame:
        raise InputError(f"{path}: {inner} and {name} must both be physical, or both comoving.")
    value = table.column(name, "DeltaSigma")
    value[sentinels(value)] = np.nan
    if source.covariance:
        covariance = read_matrix(source.covariance, (len(value), len(value)), blanks=True)
    else:
        error = table.column("error", "the error of DeltaSigma; or set [lensing] covariance")
        covariance = np.diag(np.maximum(error, 0) ** 2)
    filled = np.isfinite(value) & (np.diag(covariance) > 0)
    table.get(name, -1e5, 1e5, "DeltaSigma", filled)
    r_min, r_max = (
        table.get(each, 0, 1e3, "an edge of the annulus", filled) / h0**per_h
        for each in (inner, inner.replace("r_min", "r_max"))
    )
    bins = np.hstack([table.ranges("z", 5.0), table.ranges("richness", np.inf)])
    ignored = set(map(plain, source.ignore))
    boost, note = _table_boost(table, filled, ignored)
    notes = [note]
    if unused := [each for each in table.names if each not in table.used]:
        notes.append(f"Columns not used: {', '.join(unused)}")
    table.used |= ignored
    table.refuse_unused(
        _CORRECTIONS,
        "Name a boost factor that DeltaSigma still lacks `boost`, with `boost_error`. Apply any "
        "other correction to DeltaSigma and its error, and list its column in [lensing] ignore.",
    )
    unit = h0**times_h
    value, covariance, place = value * unit, covariance * unit**2, np.arange(len(value))
    return _Rows(bins, r_min, r_max, value, covariance, boost, place, notes, comoving)


def _table_boost(table: NumberTable, filled: BoolArray, ignore: set[str]) -> tuple[FloatArray, str]:
    """Return each row's boost factor and its error, and a note of where they came from."""
    name = table.first(*_BOOST_NAMES)
    if name is None or name in ignore:
        ignore |= {each for each in table.names if name and name in each}
        return np.full((len(filled), 2), np.nan), _NO_BOOST
    spellings = [f"{stem}_{end}" for end in ("error", "err") for stem in (name, "boost")]
    error_name = table.first(*spellings) or spellings[0]
    error = table.column(error_name, "the error of the boost factor")
    what = "the boost factor, 1 where there is no dilution"
    value = table.get(name, 0.5, 10, what, filled & (error > _NO_BOOST_ERROR))
    note = f"Used: the boost factors in {name} and {error_name}, taken as not yet applied"
    return np.column_stack([value, error]), note


def profile_points(path: Path, source: LensingFiles) -> list[int]:
    """Return the index of the point of a SACC file behind each row of its profiles."""
    return _measured(_sacc_rows(path, source), path).place.tolist()


def _sacc_rows(path: Path, source: LensingFiles) -> _Rows:
    """Read DESC's convention: physical Mpc and Msun / Mpc^2, and bins of log10(richness)."""
    with reading(path):
        file = sacc_file.open_sacc(path)
    if file.metadata.keys() & sacc_file.OUR_METADATA:
        raise InputError(f"{path} is a data vector already. Fit it, as [clustercal] data_file.")
    # Firecrown, and TXPipe before 2026, call DeltaSigma cluster_shear.
    preferred = DELTA_SIGMA if source.sacc_values == "delta_sigma" else "cluster_shear"
    other = ({DELTA_SIGMA, "cluster_shear"} - {preferred}).pop()
    kind = preferred if preferred in file.get_data_types() else other
    index = file.indices(kind, warn_empty=False)
    tracers = [sacc_file.tracers_of(file, place) for place in index]
    kinds = ("bin_z", "bin_richness", "bin_radius")
    if not (0 < len(index) <= MAX_PROFILE_ROWS and all(t.keys() >= set(kinds) for t in tracers)):
        raise InputError(
            f"{path}: needs 1 to {MAX_PROFILE_ROWS:,} points of {DELTA_SIGMA} or cluster_shear, "
            f"each with tracers {', '.join(kinds)}. Give a file that has them."
        )
    if source.covariance:
        covariance = read_matrix(source.covariance, (len(index), len(index)), blanks=True)
    elif not file.has_covariance():
        raise InputError(f"{path} has no covariance. Give the profiles' as [lensing] covariance.")
    elif sacc_file.has_scrambled_covariance(file):
        raise InputError(
            f"{path}: its profiles have the counts' Poisson variances as their own, so its "
            "covariance is in another order than its points. Write it again, in the order in which "
            f"the points are added; or give that of its {len(index)} {kind} points, in the file's "
            "order, as [lensing] covariance."
        )
    else:
        covariance = file.covariance.get_block(index)
    if not source.sacc_radii:
        raise InputError(
            f"{path}: SACC does not save the unit of its radii, and TXPipe's may be arcmin. If it "
            "ran with bin_units = mpc, set [lensing] sacc_radii = physical_mpc; else stack again."
        )
    radii = np.array([[t["bin_radius"].lower, t["bin_radius"].upper] for t in tracers])
    if source.sacc_annuli == "center":
        every = [x.center for x in file.tracers.values() if x.type_name == "bin_radius"]
        radii = _annuli(np.array([t["bin_radius"].center for t in tracers]), radii, np.array(every))
    value = file.mean[index]
    if source.sacc_values == "delta_sigma":
        value, covariance = _in_our_unit(value, covariance, path)
    elif np.any(abs(value) >= 1):
        raise InputError(f"{path}: no reduced shear reaches 1. Remove [lensing] sacc_values.")
    bins = np.array([sacc_file.bin_ends(each) for each in tracers])
    notes = [_NO_BOOST, f"Used: {kind}, in annuli from each bin_radius's {source.sacc_annuli}"]
    boost = np.full((len(bins), 2), np.nan)
    return _Rows(bins, radii[:, 0], radii[:, 1], value, covariance, boost, index, notes)


def _annuli(centre: FloatArray, edges: FloatArray, all_centres: FloatArray) -> FloatArray:
    """Return the annuli whose area-weighted mean radius is `centre`, indexed [row, end].

    Notes
    -----
    CLMM gives TXPipe the mean radius of the sources in annuli that are even in ln R. TXPipe saves
    that as the center, but not the annuli: its edges lie half way in ln R between the centers or,
    in older versions, are unrelated to them. So the centers' spacing gives the width. Where that
    is uneven the file is another code's, and its edges do.
    """
    steps = np.diff(np.log(np.unique(all_centres[all_centres > 0])))
    if len(steps) and np.ptp(steps) < _EVEN_STEPS * steps.mean():
        edges = np.broadcast_to([1, np.exp(steps.mean())], edges.shape)
    return edges * (centre / mean_radius(*edges.T))[:, np.newaxis]


def _in_our_unit(value: FloatArray, covariance: FloatArray, path: Path) -> tuple[FloatArray, ...]:
    """Convert DeltaSigma in Msun / Mpc^2, or its log10, to Msun / pc^2. Their sizes tell which."""
    given = value[np.isfinite(value) & (value != 0)]
    if np.all(abs(given) < 1e9):
        if not np.all((given > 10) & (given < 16)):
            raise InputError(
                f"{path}: its profiles are not in Msun / Mpc^2, as SACC's must be. If they are "
                "the reduced shear, set [lensing] sacc_values = reduced_shear."
            )
        # No stack is a hundred times uncertain, yet lies within the range above.
        if np.any(np.diag(covariance) > 2**2):
            raise InputError(
                f"{path}: holds log10 DeltaSigma, but with errors of over 2, so its covariance is "
                "of something else or in another order. Mend it."
            )
        value = np.where(value == 0, np.nan, 10**value)
        covariance = covariance * np.outer(value, value) * np.log(10) ** 2
    return value * 1e-12, covariance * 1e-24
