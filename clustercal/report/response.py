"""How a fit's mass responds, to first order, to the cosmology and to each survey's own data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import FloatArray
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.surrogate import Emulator
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.halos.variance import sigma_8
from clustercal.inference.block import AMPLITUDES
from clustercal.inference.chains import Chain
from clustercal.inference.fitting import Fit, derivatives, fit_at, gaussian_likelihoods
from clustercal.inference.posterior import Posterior
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.parts import Context, Point
from clustercal.selection.population import Clusters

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


def _theory(posterior: Posterior, name: str) -> Callable[[FloatArray], FloatArray]:
    return lambda points: posterior.predict(points, name).reshape(len(points), -1)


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
        @ posterior.inverse_covariance(name)
        for name in gaussian_likelihoods(posterior)
    }
    others = [name for name in posterior.likelihoods if name not in weights]
    return lambda: (
        _log_likelihood_slopes(posterior, others, point)
        - sum(weight @ np.ravel(posterior.predict(point, name)) for name, weight in weights.items())
    )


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
            with (
                _closed_forms(posterior, on_a_s),
                posterior.holding(name, factor * posterior.fixed[name]),
            ):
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
        slopes = derivatives(_theory(survey, name), survey, fit.point)
        information += slopes @ survey.inverse_covariance(name) @ slopes.T
    chosen = [survey.names.index(name) for name in names]
    absorbed = information[chosen] @ fit.covariance
    score = _log_likelihood_slopes(survey, own, fit.point)[chosen]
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
