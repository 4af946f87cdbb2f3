"""The mass at a given richness and redshift that a chain implies, and published calibrations."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.catalogs.tables import NumberTable
from clustercal.config import recorded_section
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import DataSet, Sample, richness_limits
from clustercal.data.samples import (
    PIVOT_RICHNESS,
    PIVOT_Z,
    RICHNESS,
    Proxy,
    is_central,
    pivot_coordinates,
)
from clustercal.errors import InputError, choose
from clustercal.files import shipped_root
from clustercal.halos.mass_function import mass_nodes, matched_m500c
from clustercal.halos.profiles import CRITICAL_OVERDENSITIES, Conversion, convert_mass
from clustercal.inference.chains import Chain
from clustercal.inference.posterior import Posterior
from clustercal.parameters import BOOST, BOOST_VARIANCE
from clustercal.report.response import Assumed
from clustercal.selection.mass_richness import projection_variance

SECTION = "mass_richness"
POWER_LAW = [f"{SECTION}--{name}" for name in ("ln_a", "alpha", "beta")]
MOST_DRAWS = 400  # points at which masses are worked out; so many give their error to 4%

RELATIONS, PARAMETERS = Path("data/published_relations.csv"), Path("data/published_parameters.csv")
_LN_Z_STEP = 0.5  # A spline at such steps follows an SZ relation to 0.005 in ln M.
_NUMBERS = ["mass", "mass_error", "pivot", "alpha", "alpha_error", "pivot_z", "beta", "beta_error"]


@dataclass(frozen=True)
class Masses:
    """ln of the mean M200m / Msun, its error, and the scatter of single clusters' ln M."""

    ln_mass: FloatArray
    error: FloatArray
    scatter: FloatArray


MassFunction = Callable[[FloatArray, FloatArray], Masses]


def _z_range(samples: Sequence[Sample]) -> tuple[float, float]:
    return samples[0].z_range[0], samples[-1].z_range[1]


def _richness_range(samples: Sequence[Sample]) -> tuple[float, float]:
    """Return the bins' outer edges, or the extreme clusters where those fall well short of them."""
    clusters = np.array([richness_limits(sample.nodes) for sample in samples])
    edges = np.array([sample.richness_range for sample in samples])
    return max(edges.min(), clusters.min() / 1.02), min(edges.max(), clusters.max() * 1.02)


@dataclass(frozen=True)
class Relation:
    """Masses as a function of (richness, z), and the samples that calibrated them.

    `chosen` says whether the user chose the pivot's richness, and its redshift. `is_sz` says that
    the fit was of an SZ signal against M500c.
    """

    at: MassFunction
    samples: Sequence[Sample]
    proxy: Proxy = RICHNESS
    chosen: tuple[bool, ...] = (False, False)
    is_sz: bool = False

    def is_own(self, definition: str) -> bool:
        """Say whether a mass is the one that an SZ relation was fitted to, and no NFW halo's."""
        return self.is_sz and definition == "M500c"

    def convert(
        self, ln_mass: FloatArray, z: FloatArray, definition: str, cosmology: Cosmology
    ) -> Conversion:
        """Return the step from ln M200m to another definition of mass."""
        if self.is_own(definition):
            return as_in_sz_fits(ln_mass, z, cosmology)
        return convert_mass(ln_mass, z, definition, cosmology)

    @property
    def z_range(self) -> tuple[float, float]:
        """The calibrated redshifts."""
        return _z_range(self.samples)

    @property
    def richness_range(self) -> tuple[float, float]:
        """The calibrated richnesses."""
        return _richness_range(self.samples)

    @cached_property
    def _clusters(self) -> tuple[FloatArray, FloatArray]:
        """The `pivot_coordinates` and weights of nodes that stand for all calibrated clusters."""
        nodes = [(x.nodes.richness, x.nodes.z, x.nodes.weight * x.count) for x in self.samples]
        richness, z, weight = np.hstack(nodes)
        return pivot_coordinates(richness, z), weight

    @property
    def centre(self) -> FloatArray:
        """The calibrated clusters' mean `pivot_coordinates`."""
        return np.average(self._clusters[0], axis=0, weights=self._clusters[1])

    @property
    def pivot(self) -> tuple[float, float]:
        """Where mass is quoted: at the data's pivot if chosen or central, else at the `centre`."""
        usual = self.proxy.pivot, self.proxy.pivot_z
        low, high = np.transpose([self.richness_range, self.z_range])
        kept = (low <= usual) & (usual <= high) & self.chosen | is_central(usual, *self._clusters)
        rounded = [float(f"{mean:.2g}") for mean in np.exp(self.centre) - [0, 1]]
        richness, z = np.where(kept, usual, rounded).tolist()
        return richness, z

    @property
    def at_pivot(self) -> tuple[float, float]:
        """Ln of the mean M200m / Msun at the `pivot`, and its error."""
        masses = self.at(*map(np.array, self.pivot))
        return float(masses.ln_mass), float(masses.error)

    def converted(self, definition: str, cosmology: Cosmology) -> "Relation":
        """Return the relation in another definition of mass."""
        return replace(self, at=self.converting(self.at, definition, cosmology))

    def converting(
        self, m200m: MassFunction, definition: str, cosmology: Cosmology
    ) -> MassFunction:
        """Return any masses as M200m, or as M200c or M500c with the conversion's errors added."""

        def at(richness: FloatArray, z: FloatArray) -> Masses:
            found = m200m(richness, z)
            ln_ratio, error, scatter = self.convert(found.ln_mass, z, definition, cosmology)
            errors = np.hypot(found.error, error), np.hypot(found.scatter, scatter)
            return Masses(found.ln_mass + ln_ratio, *errors)

        return m200m if definition == "M200m" else at

    def in_each_definition(self, cosmology: Cosmology) -> dict[str, tuple[float, float]]:
        """Return `at_pivot` for M200m, M200c and M500c."""
        names = ("M200m", *CRITICAL_OVERDENSITIES)
        return {name: self.converted(name, cosmology).at_pivot for name in names}


def as_in_sz_fits(ln_mass: FloatArray, z: FloatArray, cosmology: Cosmology) -> Conversion:
    """Return the step from ln M200m to the `matched_m500c` that an SZ relation was fitted to.

    That is the mass that such a fit measures, so it gains no error.
    """
    from scipy.interpolate import RegularGridInterpolator

    ln_mass, z = np.broadcast_arrays(ln_mass, z)
    nodes = np.linspace(0.01, 2.5, 36), mass_nodes(low=1e12)
    share = matched_m500c(stored_universe(cosmology, nodes[0][-1]), *nodes)
    between = RegularGridInterpolator(nodes, np.log(share), bounds_error=False, fill_value=None)
    return Conversion(between(np.stack([z, ln_mass], axis=-1)).reshape(z.shape), 0 * z, 0 * z)


def power_law(
    mean: FloatArray,
    covariance: FloatArray,
    scatter: float = 0.0,
    pivot: tuple[float, float] = (PIVOT_RICHNESS, PIVOT_Z),
) -> MassFunction:
    """Return Baxter et al. (2016), Eq. 14, given the mean and covariance of ln A, alpha, beta."""

    def at(richness: FloatArray, z: FloatArray) -> Masses:
        # ln M is linear in the parameters, so their first two moments give its own exactly.
        logs = np.log(richness / pivot[0]), np.log((1 + z) / (1 + pivot[1]))
        terms = np.stack(np.broadcast_arrays(1.0, *logs), axis=-1)
        variance = np.maximum(np.vecdot(terms @ covariance, terms), 0)
        return Masses(terms @ mean, np.sqrt(variance), np.full(variance.shape, scatter))

    return at


def has_power_law(posterior: Posterior) -> bool:
    """Say whether one of our modules takes Eq. 14, so that the parameters mean what we say."""
    return posterior.model.relation == SECTION


def _fitted_power_law(chain: Chain, posterior: Posterior, draws: FloatArray) -> MassFunction:
    names = [*POWER_LAW, f"{SECTION}--sigma"]
    known = posterior.fixed | dict(zip(chain.names, chain.samples.T, strict=True))
    columns: list[Any]
    if known.keys() >= set(names):
        weights, columns = chain.weights, [known[name] for name in names]
    else:  # A user's own module works them out.
        weights = np.full(len(draws), 1 / len(draws))
        columns = posterior.outputs(draws, *((SECTION, n.partition("--")[2]) for n in names))
    values = np.array([np.broadcast_to(column, weights.shape) for column in columns])
    covariance = np.cov(values[:3], aweights=weights, ddof=0)
    added = [known.get(each.column, 0.0) for each in (BOOST_VARIANCE, BOOST)]
    projections = np.average(projection_variance(*added) + 0 * chain.weights, weights=chain.weights)
    scatter, proxy = float(np.sqrt(weights @ values[3] ** 2 + projections)), posterior.data.proxy
    return power_law(values[:3] @ weights, covariance, scatter, (proxy.pivot, proxy.pivot_z))


def _tabulated(posterior: Posterior, draws: FloatArray, samples: Sequence[Sample]) -> MassFunction:
    """Tabulate the masses of a forward model of richness, and go on as a power law beyond.

    At a fixed flux or signal-to-noise, mass goes as a power of the distance. So the model is run
    at even steps in ln z, and splined from there to a finer table.
    """
    from scipy.interpolate import CubicSpline, RegularGridInterpolator

    richness, (near, far) = np.geomspace(*_richness_range(samples), 16), _z_range(samples)
    near = max(near, far / 200)
    z = np.geomspace(near, far, max(4, 1 + round(np.log(far / near) / _LN_Z_STEP)))
    ln_mass, scatter = posterior.evaluate(
        draws[:MOST_DRAWS],
        lambda point, _: np.stack(posterior.model.masses(point, richness, z), -3),
    ).swapaxes(0, 1)
    table = np.stack([ln_mass.mean(0), ln_mass.std(0), np.sqrt(np.mean(scatter**2, 0))], axis=-1)
    fine = np.geomspace(near, far, 100)
    table = CubicSpline(np.log(z), table)(np.log(fine))
    between = RegularGridInterpolator(
        (np.log1p(fine), np.log(richness)), table, bounds_error=False, fill_value=None
    )

    def at(richness: FloatArray, z: FloatArray) -> Masses:
        where = np.stack(np.broadcast_arrays(np.log1p(z), np.log(richness)), axis=-1)
        values = between(where).reshape(*where.shape[:-1], 3)
        return Masses(values[..., 0], np.abs(values[..., 1]), np.abs(values[..., 2]))

    return at


def chain_relation(chain: Chain, posterior: Posterior, draws: FloatArray) -> Relation | None:
    """Return the relation of a model that has one. `draws` are points of equal weight."""
    population = posterior.model.population
    if population is None or not posterior.model.has_masses:
        return None
    samples, data = population.modelled, posterior.data
    bins = recorded_section(data.config, "bins")
    chosen = tuple(
        bins.get(key, "none").lower() not in ("", "none") for key in ("pivot", "pivot_z")
    )
    if has_power_law(posterior):
        return Relation(_fitted_power_law(chain, posterior, draws), samples, data.proxy, chosen)
    is_sz = bool(data.survey.noise)
    return Relation(_tabulated(posterior, draws, samples), samples, data.proxy, chosen, is_sz)


@dataclass(frozen=True)
class Published:
    """A relation, who measured it, how, and for which catalogue.

    `mean` and `error` are those of its ln A, alpha and beta, about `pivot`. `rescaled` is what has
    been added to ln A for the cosmology, or None where that dependence is unknown.
    """

    source: str
    method: str
    catalogue: str
    pivot: tuple[float, float]
    mean: FloatArray
    error: FloatArray
    rescaled: float | None

    @property
    def at(self) -> MassFunction:
        """Its masses."""
        return power_law(self.mean, np.diag(self.error**2), pivot=self.pivot)


def is_catalogue(data: DataSet, words: str) -> bool:
    """Say whether real data name every one of these words; ``a|b`` allows either."""
    file = recorded_section(data.config, "clusters").get("file", "")
    name = f"{data.origin} {Path(file).name}".lower()
    # Within a file name, but not within a longer word or number: y1a1 holds y1, and y10 does not.
    patterns = ("|".join(map(re.escape, word.split("|"))) for word in words.lower().split())
    named = all(re.search(rf"(?:{pattern})(?!\d)", name) for pattern in patterns)
    return named and not data.truth and "mock" not in name


def _rows(path: Path, words: Sequence[str], numbers: Sequence[str]) -> list[tuple[Any, ...]]:
    """Return some columns of the working folder's table, or else of ours, by row."""
    table = NumberTable(path if path.is_file() else shipped_root() / path, "relations", 10_000)
    what = "described at the top of the file; write 0 for a slope or an error that is not given"
    columns = [table.words(x, what) for x in words] + [table.finite(x, what) for x in numbers]
    return list(zip(*columns, strict=True))


def _parameters() -> list[tuple[Any, ...]]:
    return _rows(PARAMETERS, ["source", "parameter"], ["value", "error", "mass_slope"])


def published_results(source: str) -> dict[str, tuple[float, float]]:
    """Return the cosmological parameters that a paper measured, with their errors."""
    return {name: (x, error) for own, name, x, error, _ in _parameters() if own == source and error}


def _rescaling(source: str, assumed: Assumed) -> float | None:
    """Return the change in a paper's ln(M h), from its own cosmology to the `assumed` one."""
    terms = [
        slope * (choose(assumed._asdict(), name, f"{PARAMETERS}: a slope's parameter") - value)
        for own, name, value, _, slope in _parameters()
        if own == source and slope
    ]
    return float(np.log(10) * sum(terms)) if terms and np.isfinite(terms).all() else None


def all_relations(assumed: Assumed) -> list[Published]:
    """Return every relation in the table, in Msun and at the `assumed` cosmology."""
    found = []
    for source, method, catalogue, *row in _rows(
        RELATIONS, ["source", "method", "catalogue"], _NUMBERS
    ):
        mass, mass_error, pivot, alpha, alpha_error, pivot_z, beta, beta_error = row
        if not (mass > 1e11 and pivot > 0):
            raise InputError(
                f"{RELATIONS}: the mass of {source} is not in Msun/h, or its pivot is not "
                "positive. Mend that row."
            )
        shift = _rescaling(source, assumed)
        mean = np.array([np.log(mass / assumed.h0) + (shift or 0), alpha, beta])
        error = np.array([mass_error / mass, alpha_error, beta_error])
        found.append(
            Published(source, method.lower(), catalogue, (pivot, pivot_z), mean, error, shift)
        )
    return found


def published_relations(data: DataSet, assumed: Assumed) -> list[Published]:
    """Return those of this catalogue, unless it has been measured in another unit."""
    return [
        each
        for each in all_relations(assumed)
        if is_catalogue(data, each.catalogue) and 0.2 < each.pivot[0] / data.proxy.pivot < 5
    ]
