"""How a fit's mass responds, to first order, to the cosmology and to each survey's own data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import FloatArray
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.emulator import Emulator
from clustercal.cosmology.names import AMPLITUDES
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.halos.variance import sigma_8
from clustercal.inference.chains import Chain
from clustercal.inference.fitting import Fit, derivatives, fit_at, gaussian_likelihoods
from clustercal.inference.posterior import Posterior
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.parts import Point
from clustercal.selection.population import Clusters

# The names under which a values file may give the density of matter.
_DENSITIES = ("omega_m", "ommh2", "omega_c", "omch2")
# The fractional change to each side: well above CAMB's noise, and small enough to be linear.
_STEP = 0.02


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
def _closed_forms(posterior: Posterior) -> Iterator[None]:
    """Meanwhile, take spectra from closed forms, whose errors cancel in ratios, and not CAMB."""
    with ExitStack() as stack:
        for context in (each.model.context for each in posterior.surveys):
            source = Emulator(context.box(context.surrogates.z_max))
            stack.enter_context(context.surrogates.bypass(source))
        yield


@contextmanager
def _scaled(posterior: Any, name: str, factor: float) -> Iterator[None]:
    """Meanwhile, multiply a fixed parameter for every module of a pipeline."""
    [parameter] = (each for each in posterior.pipeline.fixed_params if str(each) == name)
    start, parameter.start = parameter.start, factor * parameter.start
    try:
        yield
    finally:
        parameter.start = start


def _theory(posterior: Posterior, name: str) -> Callable[[FloatArray], FloatArray]:
    return lambda points: posterior.predict(points, name).reshape(len(points), -1)


def _inverse_covariance(posterior: Posterior, name: str) -> FloatArray:
    return np.atleast_2d(posterior.at_start("data_vector", f"{name}_inverse_covariance"))


def _log_likelihood_slopes(
    posterior: Posterior, names: Sequence[str], point: FloatArray
) -> FloatArray:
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
        name: derivatives(_theory(posterior, name), posterior, point)
        @ _inverse_covariance(posterior, name)
        for name in gaussian_likelihoods(posterior)
    }
    others = [name for name in posterior.likelihoods if name not in weights]
    return lambda: (
        _log_likelihood_slopes(posterior, others, point)
        - sum(weight @ np.ravel(posterior.predict(point, name)) for name, weight in weights.items())
    )


def cosmology_slopes(
    posterior: Posterior, chain: Chain, pivot: tuple[float, float]
) -> dict[str, float]:
    """Return d ln M / d ln Omega_m at fixed sigma_8, and d ln M / d ln sigma_8 at fixed Omega_m.

    Notes
    -----
    The density and the amplitude each give a displacement in (ln Omega_m, ln sigma_8, ln M), and
    the slopes are those of the plane through both. For a varied parameter, the displacement is its
    covariance with all others in the chain, which makes this a regression. A fixed one is changed,
    and the others follow by their Fisher covariance times the change in d ln L / d parameters.
    """
    centre = np.clip(chain.mean, posterior.lower, posterior.upper)
    closed_form = Emulator(posterior.model.context.box())

    def logs(point: Point, _: Clusters) -> FloatArray:
        given = point.cosmology
        universe = closed_form(given) if isinstance(given, Cosmology) else given
        ln_mass = posterior.model.masses(point, *pivot).ln_mass[..., 0, 0]
        columns = np.log(universe.omega_m), np.log(_sigma_8(universe)), ln_mass
        return np.stack(np.broadcast_arrays(*columns), axis=-1)

    gradient = derivatives(lambda x: posterior.evaluate(x, logs), posterior, centre)
    keys = [[f"{COSMOLOGY_SECTION}--{x}" for x in names] for names in (_DENSITIES, AMPLITUDES)]
    given = [[key for key in each if key in (*posterior.names, *posterior.fixed)] for each in keys]
    if not all(given):  # Another module sets the cosmology by parameters of its own.
        return {"omega_m": np.nan, "sigma_8": np.nan}
    density, amplitude = (each[0] for each in given)
    in_chain = np.atleast_2d(np.cov(chain.samples.T, aweights=chain.weights)) @ gradient
    moves = [
        in_chain[posterior.names.index(x)] for x in (density, amplitude) if x in posterior.names
    ]
    if fixed := [key for key in (density, amplitude) if key in posterior.fixed]:
        score, follows = _score(posterior, centre), fit_at(posterior, centre).covariance @ gradient
        for key in fixed:
            ends = []
            for factor in (1 - _STEP, 1 + _STEP):
                with _closed_forms(posterior), _scaled(posterior, key, factor):
                    ends.append(logs(*posterior.at(centre)) + score() @ follows)
            moves.append(ends[1] - ends[0])
    slopes = np.linalg.solve(np.array(moves)[:, :2], np.array(moves)[:, 2])
    return dict(zip(("omega_m", "sigma_8"), slopes.tolist(), strict=True))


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
    own = [name for name in gaussian_likelihoods(survey) if not name.startswith("survey")]
    information = np.zeros_like(fit.covariance)
    for name in own:
        slopes = derivatives(_theory(survey, name), survey, fit.point)
        information += slopes @ _inverse_covariance(survey, name) @ slopes.T
    chosen = [survey.names.index(name) for name in names]
    absorbed = information[chosen] @ fit.covariance
    score = _log_likelihood_slopes(survey, own, fit.point)[chosen]
    score -= absorbed @ derivatives(survey.log_posterior, survey, fit.point)
    fisher = information[np.ix_(chosen, chosen)] - absorbed @ information[:, chosen]
    if not fisher[0, 0] > 0:
        return None

    def ln_mass(point: Point, _: Clusters) -> FloatArray:
        return survey.model.masses(point, np.exp(centre[0]), np.expm1(centre[1])).ln_mass[..., 0, 0]

    scale = derivatives(lambda x: survey.evaluate(x, ln_mass), survey, fit.point)[chosen[0]]
    offset, error = score[0] / fisher[0, 0], fisher[0, 0] ** -0.5
    chi2 = (offset / error) ** 2, score @ np.linalg.pinv(fisher) @ score
    return SurveyTest(scale * offset, abs(scale) * error, *chdtrc((1, len(chosen)), chi2))
