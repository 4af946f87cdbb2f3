"""The masses that a chain implies, how they move with cosmology, and published calibrations."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import FloatArray
from clustercal.catalogs.tables import NumberTable
from clustercal.config import recorded_section
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.surrogate import Emulator
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.data import DataSet, Sample, richness_limits
from clustercal.data.samples import Proxy, is_central, pivot_coordinates
from clustercal.errors import InputError, choose
from clustercal.files import shipped_root
from clustercal.halos.mass_function import mass_nodes, matched_m500c
from clustercal.halos.profiles import CRITICAL_OVERDENSITIES, Conversion, convert_mass
from clustercal.halos.variance import sigma_8
from clustercal.inference.block import AMPLITUDES
from clustercal.inference.chains import Chain
from clustercal.inference.fitting import Fit, derivatives, fit_at, gaussian_likelihoods
from clustercal.inference.posterior import Posterior
from clustercal.parameters import BOOST, BOOST_VARIANCE, COSMOLOGY_SECTION
from clustercal.parts import Context, Point
from clustercal.selection.mass_richness import projection_variance
from clustercal.selection.population import Clusters

SECTION = "mass_richness"
POWER_LAW = [f"{SECTION}--{name}" for name in ("ln_a", "alpha", "beta")]
DEFINITIONS = ("M200m", *CRITICAL_OVERDENSITIES)
MOST_DRAWS = 400  # points at which masses are worked out; so many give their error to 4%

RELATIONS, PARAMETERS = Path("data/published_relations.csv"), Path("data/published_parameters.csv")
_LN_Z_STEP = 0.5  # A spline at such steps follows an SZ relation to 0.005 in ln M.
_WORDS = ["source", "method", "catalogue"]
_NUMBERS = ["mass", "mass_error", "pivot", "alpha", "alpha_error", "pivot_z", "beta", "beta_error"]


@dataclass(frozen=True)
class Masses:
    """ln of the mean M200m / Msun, its error, and the scatter of single clusters' ln M."""

    ln_mass: FloatArray
    error: FloatArray
    scatter: FloatArray


# Of richness and redshift, which may be numbers or arrays.
MassFunction = Callable[[Any, Any], Masses]
Range = tuple[float, float]


def _calibrated_ranges(samples: Sequence[Sample]) -> tuple[Range, Range]:
    """Return the ranges of richness and of redshift that some samples calibrate.

    Richness ends at the bins' outer edges, or at the extreme clusters if those fall well short.
    """
    clusters = np.array([richness_limits(sample.nodes) for sample in samples])
    edges = np.array([sample.richness_range for sample in samples])
    richness = max(edges.min(), clusters.min() / 1.02), min(edges.max(), clusters.max() * 1.02)
    return richness, (samples[0].z_range[0], samples[-1].z_range[1])


@dataclass(frozen=True)
class Relation:
    """Masses as a function of (richness, z), and the samples that calibrated them.

    Attributes
    ----------
    richness_range, z_range
        What is calibrated.
    cosmology
        The expansion, for conversions between definitions of mass.
    chosen
        Whether the user chose the pivot's richness, and its redshift.
    is_sz
        Whether the fit was of an SZ signal against M500c.
    """

    at: MassFunction
    samples: Sequence[Sample]
    richness_range: Range
    z_range: Range
    proxy: Proxy
    cosmology: Cosmology
    chosen: list[bool]
    is_sz: bool

    def is_own(self, definition: str) -> bool:
        """Say whether a mass is the one that an SZ relation was fitted to, and no NFW halo's."""
        return self.is_sz and definition == "M500c"

    def convert(self, ln_mass: FloatArray, z: FloatArray, definition: str) -> Conversion:
        """Return the step from ln M200m to another definition of mass."""
        if self.is_own(definition):
            return as_in_sz_fits(ln_mass, z, self.cosmology)
        return convert_mass(ln_mass, z, definition, self.cosmology)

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
        masses = self.at(*self.pivot)
        return float(masses.ln_mass), float(masses.error)

    def converted(self, definition: str) -> "Relation":
        """Return the relation in M200m, or in M200c or M500c with the conversion's errors added."""

        def at(richness: FloatArray, z: FloatArray) -> Masses:
            found = self.at(richness, z)
            ln_ratio, error, scatter = self.convert(found.ln_mass, np.asarray(z), definition)
            return Masses(
                ln_mass=found.ln_mass + ln_ratio,
                error=np.hypot(found.error, error),
                scatter=np.hypot(found.scatter, scatter),
            )

        return self if definition == "M200m" else replace(self, at=at)

    @property
    def in_each_definition(self) -> dict[str, tuple[float, float]]:
        """`at_pivot` in each of the `DEFINITIONS`."""
        return {name: self.converted(name).at_pivot for name in DEFINITIONS}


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
    mean: FloatArray, covariance: FloatArray, pivot: tuple[float, float], scatter: float = 0.0
) -> MassFunction:
    """Return the masses of a power law, given the mean and covariance of ln A, alpha and beta.

    Notes
    -----
    Baxter et al. (2016), Eq. 14, about the `pivot` (richness_0, z_0), with M200m in Msun:

        ln <M> = ln A + alpha ln(richness / richness_0) + beta ln((1 + z) / (1 + z_0))
    """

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
    return power_law(values[:3] @ weights, covariance, (proxy.pivot, proxy.pivot_z), scatter)


def _tabulated(posterior: Posterior, draws: FloatArray, ends: Range, z_ends: Range) -> MassFunction:
    """Tabulate the masses of a forward model of richness, and go on as a power law beyond.

    At a fixed flux or signal-to-noise, mass goes as a power of the distance. So the model is run
    at even steps in ln z, and splined from there to a finer table.
    """
    from scipy.interpolate import CubicSpline, RegularGridInterpolator

    richness, (near, far) = np.geomspace(*ends, 16), z_ends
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
    ranges, bins = _calibrated_ranges(samples), recorded_section(data.config, "bins")
    chosen = [bins.get(key, "").lower() not in ("", "none") for key in ("pivot", "pivot_z")]
    if has_power_law(posterior):
        at, is_sz = _fitted_power_law(chain, posterior, draws), False
    else:
        at, is_sz = _tabulated(posterior, draws, *ranges), bool(data.survey.noise)
    # The expansion at the posterior's mean, whichever module gives its parameters.
    names = [x for x in ("omega_m", "h0", "w", "wa") if posterior.writes(COSMOLOGY_SECTION, x)]
    centre = np.clip(chain.mean, posterior.lower, posterior.upper)
    values = posterior.outputs(centre, *((COSMOLOGY_SECTION, name) for name in names))
    cosmology = Cosmology.of(dict(zip(names, map(float, values), strict=True)))
    return Relation(at, samples, *ranges, data.proxy, cosmology, chosen, is_sz)


# --------------------------------------------------------------------------------------------------
# How a fit's mass responds, to first order, to the cosmology and to each survey's own data.

# The names under which a values file may give the density of matter.
_DENSITIES = ("omega_m", "ommh2", "omega_c", "omch2")
# The fractional change to each side: well above CAMB's noise, and small enough to be linear.
_STEP = 0.02
# Over a smaller fractional spread of a parameter, a chain's noise would swamp the slope with it.
_NARROW = 0.03


class Assumed(NamedTuple):
    """The parameters on which masses depend most. `ln_a_s` is ln(1e10 A_s), and may be NaN."""

    omega_m: float
    sigma_8: float
    h0: float
    ln_a_s: float


def _sigma_8(universe: Universe) -> float:
    """Return that of all matter. Neutrinos hardly cluster on this scale, so they dilute it."""
    stated = universe.cosmology and universe.cosmology.sigma_8
    return stated or sigma_8(universe) * universe.omega_traced / universe.omega_m


def assumed_cosmology(posterior: Posterior, point: FloatArray) -> Assumed:
    """Return the cosmology at a point. Where it is fixed, this reuses the fit's own CAMB run."""
    universe, box = posterior.at(point)[0].cosmology, posterior.model.context.box()
    if isinstance(universe, Cosmology):
        universe = stored_universe(universe, box.z_max, box.k_max, box.total_matter)
    values = universe.omega_m, _sigma_8(universe), universe.h0, np.log(1e10 * universe.a_s)
    return Assumed(*map(float, values))


@contextmanager
def _closed_forms(posterior: Posterior, on_a_s: float) -> Iterator[None]:
    """Meanwhile, take spectra from closed forms, whose errors cancel in differences, and not CAMB.

    `on_a_s` is the factor on A_s with which they have CAMB's sigma_8.
    """

    def source(context: Context) -> Callable[[Cosmology], Universe]:
        closed_form = Emulator(context.box(context.surrogates.z_max))
        return lambda cosmology: closed_form(replace(cosmology, a_s=on_a_s * cosmology.a_s))

    with ExitStack() as stack:
        for context in (each.model.context for each in posterior.surveys):
            stack.enter_context(context.surrogates.bypass(source(context)))
        yield


def _theory_slopes(posterior: Posterior, name: str, point: FloatArray) -> FloatArray:
    """Return the derivatives of a likelihood's theory, indexed [parameter, row]."""
    return derivatives(lambda x: posterior.predict(x, name).reshape(len(x), -1), posterior, point)


def _ln_like_slopes(posterior: Posterior, names: Sequence[str], point: FloatArray) -> FloatArray:
    if not (keys := [("likelihoods", f"{name}_like") for name in names]):
        return np.zeros(len(point))
    return derivatives(lambda x: np.sum(posterior.outputs(x, *keys), axis=0), posterior, point)


def _score(posterior: Posterior, point: FloatArray) -> Callable[[], FloatArray]:
    """Return a function that gives d ln L / d parameters at a point, less a constant.

    Notes
    -----
    For a Gaussian likelihood of a theory t, that is -J C^-1 t. Its derivatives J are taken once,
    so that the score changes with the cosmology just as the Fisher matrix expects.
    """
    weights = {
        name: _theory_slopes(posterior, name, point) @ posterior.inverse_covariance(name)
        for name in gaussian_likelihoods(posterior)
    }
    others = [name for name in posterior.likelihoods if name not in weights]

    def score() -> FloatArray:
        gaussian = sum(x @ np.ravel(posterior.predict(point, name)) for name, x in weights.items())
        return _ln_like_slopes(posterior, others, point) - gaussian

    return score


def cosmology_slopes(
    posterior: Posterior, chain: Chain, draws: FloatArray, pivot: tuple[float, float]
) -> dict[str, float]:
    """Return d ln M / d ln Omega_m at fixed sigma_8, and d ln M / d ln sigma_8 at fixed Omega_m.

    Notes
    -----
    The density and the amplitude each give a move in (ln Omega_m, ln sigma_8, ln M), and the slopes
    are those of the plane through both. A varied parameter's move is its covariance with those
    three, which makes this a regression. That is the chain's or, where the parameter hardly varies,
    the Fisher matrix's. A fixed parameter is changed, and the varied ones follow by their Fisher
    covariance times the change in d ln L / d parameters. `draws` are points of equal weight.
    """
    centre, names = np.clip(chain.mean, posterior.lower, posterior.upper), posterior.names
    closed_form = Emulator(posterior.model.context.box())

    def logs(point: Point, _: Clusters) -> FloatArray:
        given = point.cosmology
        if isinstance(given, Cosmology):
            amplitude = given.sigma_8 or _sigma_8(closed_form(given))
        else:
            amplitude = _sigma_8(given)
        ln_mass = posterior.model.masses(point, *pivot).ln_mass[..., 0, 0]
        return np.stack(np.broadcast_arrays(*np.log([given.omega_m, amplitude]), ln_mass), axis=-1)

    gradient = derivatives(lambda x: posterior.evaluate(x, logs), posterior, centre)

    @cache
    def in_chain() -> FloatArray:
        # The whole chain gives the linear part, so that the draws add little noise.
        curved = posterior.evaluate(draws, logs) - draws @ gradient
        covariance = np.atleast_2d(np.cov(chain.samples.T, aweights=chain.weights, ddof=0))
        return covariance @ gradient + (draws - draws.mean(0)).T @ curved / len(draws)

    @cache
    def linear() -> tuple[Callable[[], FloatArray], FloatArray]:
        return _score(posterior, centre), fit_at(posterior, centre).covariance @ gradient

    def move(name: str) -> FloatArray:
        if name in names:
            index = names.index(name)
            is_narrow = chain.sd[index] < _NARROW * abs(chain.mean[index])
            return (linear()[1] if is_narrow else in_chain())[index]
        (score, follows), ends = linear(), []
        rough = np.exp(logs(*posterior.at(centre))[1])
        on_a_s = (assumed_cosmology(posterior, centre).sigma_8 / rough) ** 2
        for factor in (1 - _STEP, 1 + _STEP):
            changed = posterior.holding(name, factor * posterior.fixed[name])
            with _closed_forms(posterior, on_a_s), changed:
                ends.append(logs(*posterior.at(centre)) + score() @ follows)
        return ends[1] - ends[0]

    keys = [[f"{COSMOLOGY_SECTION}--{x}" for x in kind] for kind in (_DENSITIES, AMPLITUDES)]
    given = [[key for key in kind if key in (*names, *posterior.fixed)] for kind in keys]
    if all(given):
        moves = np.array([move(kind[0]) for kind in given])
        with suppress(np.linalg.LinAlgError):
            omega_m, amplitude = np.linalg.solve(moves[:, :2], moves[:, 2]).tolist()
            return {"omega_m": omega_m, "sigma_8": amplitude}
    # Another module sets the cosmology by parameters of its own, or reads it from files.
    return {"omega_m": np.nan, "sigma_8": np.nan}


class SurveyTest(NamedTuple):
    """One survey's ln M less that of the others on its relation, with its error and p-value.

    `p_with_slopes` tests the whole relation, and not only its amplitude.
    """

    ln_mass: float
    sd: float
    p_value: float
    p_with_slopes: float


def survey_test(
    survey: Posterior, fit: Fit, names: Sequence[str], centre: FloatArray
) -> SurveyTest | None:
    """Let one of several surveys have its own offsets in shared parameters, the amplitude first.

    `centre` is its clusters' ln(richness) and ln(1 + z). A survey that has no Gaussian likelihood
    of those parameters gives no test.

    Notes
    -----
    Rao's score test, about the joint fit and with all its parameters marginalised. The offsets are
    F^-1 s and their chi-squared is s F^-1 s, for the score s and Fisher matrix F that remain.
    """
    gaussians = gaussian_likelihoods(survey)
    own = [x for x in gaussians if not x.startswith("survey") and not x.endswith("_prior")]
    information = np.zeros_like(fit.covariance)
    for name in own:
        slopes = _theory_slopes(survey, name, fit.point)
        information += slopes @ survey.inverse_covariance(name) @ slopes.T
    chosen = [survey.names.index(name) for name in names]
    absorbed = information[chosen] @ fit.covariance
    score = _ln_like_slopes(survey, own, fit.point)[chosen]
    score -= absorbed @ derivatives(survey.log_profile, survey, fit.point)
    fisher = information[np.ix_(chosen, chosen)] - absorbed @ information[:, chosen]
    if not fisher[0, 0] > 0:
        return None

    def ln_mass(point: Point, _: Clusters) -> FloatArray:
        return survey.model.masses(point, np.exp(centre[0]), np.expm1(centre[1])).ln_mass[..., 0, 0]

    scale = derivatives(lambda x: survey.evaluate(x, ln_mass), survey, fit.point)[chosen[0]]
    offset, error = score[0] / fisher[0, 0], fisher[0, 0] ** -0.5
    chi2 = (offset / error) ** 2, score @ np.linalg.pinv(fisher) @ score
    return SurveyTest(scale * offset, abs(scale) * error, *chdtrc((1, len(chosen)), chi2))


# --------------------------------------------------------------------------------------------------
# Published calibrations.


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
        return power_law(self.mean, np.diag(self.error**2), self.pivot)


def own_definition(data: DataSet) -> str | None:
    """Return which mass a gas sample's observable is, by its label or column; None if it is none.

    Planck's MSZ and a bare M500 are M500c.
    """
    column = recorded_section(data.config, "clusters").get("richness", "")
    names = f"{data.proxy.symbol} {column}".lower()
    found = re.search(r"(?<!lu)m(?:ass)?_?(?:sz_?)?(500|200m?|sz)", names)
    if data.proxy.is_optical or not found:
        return None
    return {"200": "M200c", "200m": "M200m"}.get(found[1], "M500c")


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
    for source, method, catalogue, *row in _rows(RELATIONS, _WORDS, _NUMBERS):
        mass, mass_error, pivot, alpha, alpha_error, pivot_z, beta, beta_error = row
        if not (mass > 1e11 and pivot > 0):
            raise InputError(
                f"{RELATIONS}: the mass of {source} is not in Msun/h, or its pivot is not "
                "positive. Mend that row."
            )
        shift = _rescaling(source, assumed)
        mean = np.array([np.log(mass / assumed.h0) + (shift or 0), alpha, beta])
        error = np.array([mass_error / mass, alpha_error, beta_error])
        about = pivot, pivot_z
        found.append(Published(source, method.lower(), catalogue, about, mean, error, shift))
    return found


def published_relations(data: DataSet, assumed: Assumed) -> list[Published]:
    """Return those of this catalogue, unless it has been measured in another unit."""
    named = [each for each in all_relations(assumed) if is_catalogue(data, each.catalogue)]
    return [each for each in named if 0.2 < each.pivot[0] / data.proxy.pivot < 5]
