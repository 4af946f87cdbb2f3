"""The best fit of a posterior, its Gaussian errors, samples from it, and its surrogates' errors."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.surrogate import Emulator, Focus, train_emulator
from clustercal.cosmology.universe import Cosmologies, Cosmology
from clustercal.errors import InputError, log
from clustercal.inference import ensemble
from clustercal.inference.chains import Chain, Run, markov_chain
from clustercal.inference.ensemble import Ensemble, Guide, GuideFitter, default_walkers
from clustercal.inference.posterior import Posterior
from clustercal.optimise import OfPoints, curvature, information_in_mean, minimise, slopes
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.parts import Context

_CURVATURE_STEP = 0.01  # of each prior's width; well above rounding, and below a posterior's width
# The numbers of parameters for which a guide pays. With fewer, a fit takes a second without one.
# With more, the guide's own cost, which grows as the sixth power, is too high.
GUIDED_SIZES = range(10, 65)
_MOST_SEARCHES, _AT_PEAK = 4, 0.05  # A best fit is searched for until it is so many errors away.
_START_SPREAD = 0.3  # of walkers about the best fit, in its errors
_NEAR_PEAK = 0.01  # The search for that best fit ends once a step gains less than this in ln P.


@dataclass(frozen=True)
class Fit:
    """A point, with the Gaussian approximation to the posterior around it.

    `dof` is the number of data less the number of parameter combinations that the data, rather
    than the priors, determine. That includes any that a likelihood marginalises over by itself.
    """

    names: list[str]
    point: FloatArray
    covariance: FloatArray
    chi2: float
    dof: int

    @property
    def error(self) -> FloatArray:
        """The standard deviation of each parameter."""
        return np.sqrt(np.diag(self.covariance))


def _steps(posterior: Posterior) -> FloatArray:
    # CAMB's results are noisy at 1e-5, so a cosmology needs wider steps.
    return posterior.prior_sd * (1e-5 if posterior.is_fast else 3e-3)


def derivatives(function: OfPoints, posterior: Posterior, point: FloatArray) -> FloatArray:
    """Return those of a function of points, indexed [parameter, ...], from inside the prior."""
    return slopes(function, point, _steps(posterior), (posterior.lower, posterior.upper))


def _peak(
    log_probability: OfPoints,
    posterior: Posterior,
    start: FloatArray,
    covariance: FloatArray,
    tolerance: float = 1e-9,
) -> FloatArray:
    bounds = posterior.lower, posterior.upper
    tolerance = tolerance if posterior.is_fast else max(tolerance, 1e-4)
    steps = _steps(posterior)
    found = minimise(lambda x: -log_probability(x), start, covariance, steps, bounds, tolerance)
    if not found.converged:
        raise InputError("No best fit was found. Start nearer to it, in the values file.")
    return found.point


def with_prior_widths(posterior: Posterior, fisher: FloatArray) -> FloatArray:
    """Return the covariance from a Fisher matrix, with each prior as a Gaussian of its width."""
    scale = np.outer(posterior.prior_sd, posterior.prior_sd)
    return scale * np.linalg.inv(fisher * scale + np.eye(len(scale)))


def gaussian_likelihoods(posterior: Posterior) -> list[str]:
    """Return the likelihoods that write a theory vector and its inverse covariance."""
    with_theory = posterior.likelihoods_with("theory")
    return [n for n in posterior.likelihoods_with("inverse_covariance") if n in with_theory]


def _information(
    ln_like: OfPoints, posterior: Posterior, point: FloatArray, guess: FloatArray | None
) -> FloatArray:
    """Return the curvature of ln L at a point or, given a `guess` at the errors, its Fisher matrix.

    Notes
    -----
    The two are equal only at a peak, so the curvature H is taken at the nearest one, a step s away.
    What lies along s is then moved to the point: H - H s s H / (s H s) + g g / (2 fall), where g
    is the gradient there. That is exact for a Gaussian in the parameters or in one function of
    them.
    """
    peak = point if guess is None else _peak(ln_like, posterior, point, guess)
    steps = _CURVATURE_STEP * posterior.prior_sd
    matrix = curvature(ln_like, peak, steps, (posterior.lower, posterior.upper))
    if guess is None or not np.isfinite(matrix).all():
        return matrix
    pull, fall = matrix @ (point - peak), -np.diff(ln_like(np.array([peak, point]))).item()
    if not (bend := pull @ (point - peak)) > 1:
        return matrix
    slope = derivatives(ln_like, posterior, point)
    return matrix - np.outer(pull, pull) / bend + np.outer(slope, slope) / (2 * fall)


def fit_at(
    posterior: Posterior,
    point: FloatArray,
    *,
    expected: bool = False,
    slopes_at: FloatArray | None = None,
    watch: Callable[[OfPoints], OfPoints] = lambda function: function,
) -> Fit:
    """Return the goodness of fit and the Gaussian errors at a given point.

    Every likelihood counts: by its theory vector and covariance or, lacking those, by its
    curvature. `expected` asks for the errors that data without noise would give there.
    `slopes_at` is another point at which to differentiate the theory. `watch` wraps each function
    of points, to show progress.
    """
    names = gaussian_likelihoods(posterior)
    fisher = tested = np.zeros((len(point), len(point)))
    n_data = 0
    if names:
        keys = [("data_vector", f"{name}_theory") for name in names]
        theory = watch(lambda points: np.column_stack(posterior.outputs(points, *keys)))
        ends = np.cumsum([np.size(posterior.at_start(*key)) for key in keys])
        d_theory = derivatives(theory, posterior, point if slopes_at is None else slopes_at)
        parts = np.split(d_theory, ends[:-1], axis=1)
        for name, d_mean in zip(names, parts, strict=True):
            inverse = posterior.inverse_covariance(name)
            fisher = fisher + (own := information_in_mean(d_mean, inverse))
            if name in posterior.likelihoods_with("chi2"):
                tested, n_data = tested + own, n_data + len(inverse)

    if others := [name for name in posterior.likelihoods if name not in names]:
        terms = [("likelihoods", f"{name}_like") for name in others]
        ln_like = watch(lambda points: np.sum(posterior.outputs(points, *terms), axis=0))
        guess = with_prior_widths(posterior, fisher)
        fisher = fisher + _information(ln_like, posterior, point, guess if expected else None)
    if not np.isfinite(fisher).all():
        raise InputError(
            "The pipeline rules out points beside the one at which errors are wanted, so they are "
            "not Gaussian. Put that limit in the values file's ranges, or run a chain."
        )
    covariance = with_prior_widths(posterior, fisher)
    marginalised = sum(
        posterior.at_start("data_vector", f"{name}_marginalised")
        for name in posterior.likelihoods_with("marginalised")
    )
    dof = n_data - round(np.trace(tested @ covariance) + marginalised)
    return Fit(posterior.names, point, covariance, float(posterior.chi2(point)), dof)


def fit_at_peak(posterior: Posterior, start: FloatArray) -> Fit:
    """Search for the peak from `start`, and return the model's linear fit about it."""
    fit = fit_at(posterior, start)
    # A search stalls in a curved valley, and goes on when it is given the errors where it stopped.
    for _ in range(_MOST_SEARCHES):
        fit = fit_at(posterior, _peak(posterior.log_profile, posterior, fit.point, fit.covariance))
        room = np.minimum(fit.point - posterior.lower, posterior.upper - fit.point) / fit.error
        slope = derivatives(posterior.log_profile, posterior, fit.point) * (room > _AT_PEAK)
        if slope @ fit.covariance @ slope < _AT_PEAK**2:
            break
    return fit


def with_errors_from_inside(posterior: Posterior, fit: Fit) -> Fit:
    """Return a fit whose errors come from the theory's slopes one error inside the ranges, or more.

    That is where the posterior lies when its peak is at an edge. At the edge itself a slope can
    vanish, as that of a scatter does at zero, and hide a degeneracy that sets the other errors.
    """
    inside = np.clip(fit.point, posterior.lower + fit.error, posterior.upper - fit.error)
    if np.array_equal(inside, fit.point) or not np.isfinite(posterior.log_profile(inside)):
        return fit
    return replace(fit, covariance=fit_at(posterior, fit.point, slopes_at=inside).covariance)


def best_fit(posterior: Posterior, start: FloatArray | None = None) -> Fit:
    """Find the peak of the posterior, without its prior on the amplitude.

    Parameters
    ----------
    posterior
        From `load_pipeline` or `Posterior`.
    start
        A point, of shape (len(posterior.names),); by default, that of the values file.

    Returns
    -------
    The `point` and its Gaussian `error`, in the order of `names`; `covariance`, `chi2` and `dof`.
    Near the edge of a range the errors are rough, so quote a chain's.

    Examples
    --------
    >>> fit = clustercal.best_fit(clustercal.load_pipeline("pipelines/sdss_dr8.ini"))
    >>> fit.names[0], round(float(fit.point[0]))
    ('mass_richness--ln_a', 33)
    """
    peak = fit_at_peak(posterior, posterior.start if start is None else start)
    return with_errors_from_inside(posterior, peak)


def first_walkers(posterior: Posterior, random: np.random.Generator, guided: bool) -> FloatArray:
    """Return a point for each walker: close to the start, unless there is a `better_start`."""
    size = len(posterior.names)
    shape = default_walkers(size, guided), size
    # A mix of the start and a draw from the whole range is always inside that range.
    anywhere = random.uniform(posterior.lower, posterior.upper, shape)
    ball = posterior.start + 0.01 * (anywhere - posterior.start)
    return better_start(posterior, ball, random, guided)


def with_covariances(posterior: Posterior) -> Posterior:
    """Return a copy whose start has the covariances, which stages leave out under a sampler."""
    brief = {x for survey in posterior.surveys for x in survey.stages if not x.detailed}
    for stage in brief:
        stage.detailed = True
    whole = copy.copy(posterior)
    whole._first = posterior.evaluator.run(posterior.start)
    for stage in brief:
        stage.detailed = False
    return whole


def guide_fitter(posterior: Posterior) -> GuideFitter | None:
    """Return what fits the sampler's guide, if that pays: it needs thousands of quick points."""
    is_quick = posterior.evaluator.can_batch(cosmologies=True)
    if not (is_quick and len(posterior.names) in GUIDED_SIZES):
        return None
    posterior = with_covariances(posterior)
    if not (names := gaussian_likelihoods(posterior)):
        return None
    terms = [("likelihoods", f"{x}_like") for x in posterior.likelihoods + posterior.named_priors]
    theories = [("data_vector", f"{name}_theory") for name in names]

    def predict(points: FloatArray) -> list[FloatArray]:
        found = posterior.outputs(points, *terms, *theories)
        ln_p = posterior.log_parameter_priors(points) + sum(found[: len(terms)])
        return [ln_p, *found[len(terms) :]]

    inverses = list(map(posterior.inverse_covariance, names))
    return partial(Guide.fit, predict, inverses, (posterior.lower, posterior.upper))


def trial_samples(posterior: Posterior) -> FloatArray | None:
    """Return those of the trial chain about which its surrogates were refined, if there was one."""
    trials = posterior.model.context.surrogates.trials
    if not (trials and (found := trials.get(posterior.fingerprint))):
        return None
    return np.column_stack([found[name] for name in posterior.names])


def better_start(
    posterior: Posterior, walkers: FloatArray, random: np.random.Generator, guided: bool
) -> FloatArray:
    """Move walkers to samples of any trial chain, which shortens the burn-in.

    Failing that, `guided` ones go about the best fit, since a guide is slow to climb to it.
    """
    if (trial := trial_samples(posterior)) is not None and len(trial) >= len(walkers):
        return random.choice(trial, len(walkers), replace=False)
    if not guided:
        return walkers
    try:
        whole = with_covariances(posterior)
        guess = fit_at(whole, posterior.start).covariance
        fit = fit_at(whole, _peak(whole.log_profile, whole, posterior.start, guess, _NEAR_PEAK))
    except InputError:
        return walkers
    offsets = random.normal(size=walkers.shape) @ np.linalg.cholesky(fit.covariance).T
    points, lower, upper = fit.point + _START_SPREAD * offsets, posterior.lower, posterior.upper
    points = upper - abs(upper - lower - abs(points - lower))  # mirrored into the ranges
    return np.where(np.isfinite(posterior.log_posterior(points))[:, np.newaxis], points, walkers)


def sample(
    posterior: Posterior,
    effective_samples: int = ensemble.EFFECTIVE_SAMPLES,
    seed: int = 1,
    max_steps: int = ensemble.MAX_STEPS,
    progress: bool = True,
) -> Chain:
    """Run the pipelines' ensemble sampler until it converges. `write_chain` saves the result.

    Parameters
    ----------
    posterior
        From `load_pipeline` or `Posterior`.
    effective_samples
        The least number of independent samples wanted, in every parameter.
    seed
        The same seed gives the same chain.
    max_steps
        The most steps that each walker takes.
    progress
        Whether to print how far it is.

    Returns
    -------
    The chain after burn-in: `names`, `samples` indexed [sample, parameter], `mean` and `sd`. Quote
    it only if it is `converged`; `problem` says why not.

    Examples
    --------
    >>> posterior = clustercal.load_pipeline("pipelines/sdss_dr8.ini")
    >>> chain = clustercal.sample(posterior, max_steps=5, progress=False)  # far too few
    >>> chain.converged, chain.samples.shape[1] == len(posterior.names)
    (False, True)
    """
    random, fit_guide = np.random.default_rng(seed), guide_fitter(posterior)
    start = first_walkers(posterior, random, bool(fit_guide))
    run = Ensemble(posterior.chain_columns, posterior.names, seed, effective_samples, max_steps)
    run.fit_guide, run.trial = fit_guide, trial_samples(posterior)
    run.report = print if progress else lambda _: None
    rows = np.array([rows for _, rows in run.steps(start)])
    positions, log_posteriors = np.array(run.positions), np.array(run.log_posteriors)
    chain = markov_chain(posterior.names, "emcee", positions, log_posteriors, effective_samples)
    return replace(chain, run=Run(posterior, seed, positions, rows))


# --------------------------------------------------------------------------------------------------
# Hold a pipeline's surrogates to CAMB where its posterior is, before a chain and after it.

CHECKED_POINTS = 4  # of a finished chain; each costs a run of CAMB
# The error allowed in chi2 at 95% of the points, to each of the emulator of CAMB's spectra and
# the surrogates that are trained on it. Together they must stay under 0.1.
_CHI2_TOLERANCE = 0.05
# Of the trial chain's points, so many test the error, and so many may become training points.
_TRIAL_POINTS, _CANDIDATES = 60, 4000
# Caps on the runs of CAMB, the training points and the rounds of refinement, to bound the time.
_MOST_RUNS, _MOST_POINTS, _ROUNDS = 240, 1800, 5
# The trial chain is judged after each block of so many steps, and runs for at most so many blocks.
# With a guide it mixes sooner.
_BLOCK, _GUIDED_BLOCK, _MOST_BLOCKS = 100, 40, 30
# It goes on while a block changes its median log posterior by this, or widens its cosmologies by
# this factor.
_STILL_CLIMBING, _STILL_SPREADING = 1.5, 1.15
_NEW_TRIAL = 1.0  # It is run again if refining the surrogates changes chi2 along it by this rms.
# Factors by which training points are spread out: the trial chain is short, and tails matter too.
_WIDER = (1.1, 1.4, 2.0)
# A surrogate is rough if its error over the whole prior is this many times its tolerance.
_FAR_OUTSIDE_TOLERANCE = 3.0


def _contexts(posterior: Posterior) -> list[Context]:
    return [each.model.context for each in posterior.surveys if each.model.context.is_emulated]


def _emulator(context: Context, runs: tuple[Cosmology, ...]) -> Emulator:
    return train_emulator(context.box(context.surrogates.z_max), runs)


def _direct_chi2(
    posterior: Posterior, points: FloatArray, runs: tuple[Cosmology, ...] | None = None
) -> FloatArray:
    """Return -2 ln L with no surrogates: from CAMB, or its emulator with these further `runs`."""
    with ExitStack() as stack:
        for each in _contexts(posterior):
            z_max, k_max, total = each.surrogates.z_max, each.k_max, each.total_matter
            camb = partial(stored_universe, z_max=z_max, k_max=k_max, total_matter=total)
            source = camb if runs is None else _emulator(each, runs)
            stack.enter_context(each.surrogates.bypass(source))
        label = f"Surrogate: check against {'CAMB' if runs is None else 'its spectra'}"
        return -2 * np.array([posterior.log_likelihood(x) for x in progress(points, label)])


def chi2_errors(posterior: Posterior, points: FloatArray) -> FloatArray:
    """Return -2 ln L of the surrogates less that of CAMB itself, at each point."""
    return -2 * posterior.log_likelihood(points) - _direct_chi2(posterior, points)


def chain_error(posterior: Posterior, chain: Chain) -> float:
    """Return the largest error in chi2 at a few points of a chain."""
    points = np.random.default_rng(1).choice(chain.samples, CHECKED_POINTS, p=chain.weights)
    return float(np.abs(chi2_errors(posterior, np.unique(points, axis=0))).max())


def _trial_chain(posterior: Posterior, start: FloatArray, seed: int) -> FloatArray:
    """Run walkers until they stop climbing and spreading, and return their last steps."""
    run = Ensemble(
        lambda points: posterior.log_posterior(points)[:, np.newaxis],
        posterior.names,
        seed,
        max_steps=_BLOCK * _MOST_BLOCKS,
        report=lambda text: log.warning("Surrogate: trial chain. %s", text.partition(":")[0]),
        fit_guide=guide_fitter(posterior),
    )
    block = _GUIDED_BLOCK if run.fit_guide else _BLOCK
    watched = [name.startswith(f"{COSMOLOGY_SECTION}--") for name in posterior.names]
    for step, _ in enumerate(run.steps(start), 1):
        if step % block == 0 and step > 2 * block:
            last = [slice(-2 * block, -block), slice(-block, None)]
            before, now = (np.median(run.log_posteriors[each]) for each in last)
            narrow, wide = (np.std(run.positions[each], axis=(0, 1))[watched] for each in last)
            if abs(now - before) < _STILL_CLIMBING and np.all(wide < _STILL_SPREADING * narrow):
                break
    return np.array(run.positions[-2 * block :])


def _cosmologies(posterior: Posterior, context: Context, points: FloatArray) -> list[Cosmology]:
    """Return those of some points, spread more widely."""
    box = context.box()
    values = {name: low for name, low, _ in box.limits} | {
        name.removeprefix(f"{COSMOLOGY_SECTION}--"): column[:, np.newaxis]
        for name, column in zip(posterior.names, points.T, strict=True)
    }
    positions = box.position(Cosmologies(**{name: values[name] for name, _, _ in box.limits}))
    centre = positions.mean(axis=0)
    return box.around(centre + np.resize(_WIDER, (len(points), 1)) * (positions - centre))


def _from_rows(rows: FloatArray) -> tuple[Cosmology, ...]:
    return tuple(Cosmology(*(None if np.isnan(x) else x for x in row)) for row in rows.tolist())  # type: ignore[arg-type]


def _usual_error(found: FloatArray, better: FloatArray) -> float:
    """Return the difference that 95% of the points are within."""
    return float(np.quantile(np.nan_to_num(abs(found - better), nan=np.inf), 0.95, method="lower"))


def _further_runs(
    posterior: Posterior, points: FloatArray, near: list[Cosmology]
) -> tuple[tuple[Cosmology, ...], FloatArray]:
    """Run CAMB at cosmologies `near` the posterior until chi2 settles. Return those, and chi2.

    The first runs test the shipped ratio, at typical cosmologies. The most telling ones are
    extreme, and with no other runs their corrections would be spread over the whole posterior.
    If the ratio passes it is left as it is, since so few runs would add only their own noise.
    """
    typical = near[:: len(_WIDER)]  # those that were spread out least
    context, runs = _contexts(posterior)[0], tuple[Cosmology, ...]()
    n_slow, chi2 = context.box().n_slow, _direct_chi2(posterior, points, runs)
    most = min(12 + 8 * n_slow**2, _MOST_RUNS)
    while n_slow and (done := len((emulator := _emulator(context, runs)).runs)) < most:
        count = min(2 + n_slow * done // 12, most - done)
        runs += tuple(emulator.most_telling(near, count) if done else typical[:count])
        before, chi2 = chi2, _direct_chi2(posterior, points, runs)
        change = _usual_error(before, chi2)
        if not done and change <= _CHI2_TOLERANCE:
            return (), before
        if change <= 2 * _CHI2_TOLERANCE:
            break
        log.warning("Surrogate: %d more runs of CAMB changed chi2 by %.2g.", count, change)
    return runs, chi2


def _further_points(
    contexts: list[Context], near: list[Cosmology], count: int
) -> tuple[Cosmology, ...]:
    """Choose among cosmologies `near` the posterior, for the surrogate that is hardest to fit."""
    every = [each for context in contexts for each in context.surrogates.values()]
    hardest = max(every, key=lambda each: each.error.max()).process
    positions = np.array(list(map(contexts[0].box().position, near)))
    return tuple(near[each] for each in hardest.most_telling(positions, count))


def _find_focus(posterior: Posterior) -> Arrays:
    """Refit the surrogates about a trial chain, until they give the emulator's chi2 along it."""
    contexts, focus, random = _contexts(posterior), Focus(), np.random.default_rng(1)
    size, guided = len(contexts[0].box().varied), bool(guide_fitter(posterior))
    log.warning("Surrogate: finding the posterior, to refine it there. This is done once.")
    walkers, has_moved, runs = first_walkers(posterior, random, guided), True, focus.runs
    for trial in range(_ROUNDS):
        if has_moved:
            steps = _trial_chain(posterior, walkers, trial)
            walkers, points = steps[-1], np.unique(steps.reshape(-1, walkers.shape[1]), axis=0)
            points = random.permutation(points)[:_CANDIDATES]
            tests, near = points[:_TRIAL_POINTS], _cosmologies(posterior, contexts[0], points)
            if trial:
                exact = _direct_chi2(posterior, tests, runs)
            else:
                runs, exact = _further_runs(posterior, tests, near)
        chi2 = -2 * posterior.log_likelihood(tests)
        if trial:
            if (error := _usual_error(chi2, exact)) <= _CHI2_TOLERANCE:
                break
            log.warning("Surrogate: chi2 is still off by up to %.2g. Refining it again.", error)
        used = set(focus.points)
        near = [each for each in near if each not in used]
        count = min(max(10 + size**3, len(focus.points)), _MOST_POINTS - len(focus.points))
        focus = Focus(focus.points + _further_points(contexts, near, count), runs)
        for context in contexts:
            context.surrogates.refine(focus)
        if len(focus.points) >= _MOST_POINTS:
            break
        has_moved = not np.std(chi2 + 2 * posterior.log_likelihood(tests)) < _NEW_TRIAL
    samples = dict(zip(posterior.names, points.T, strict=True))
    for name, cosmologies in focus._asdict().items():
        samples[name] = np.array(list(map(astuple, cosmologies)), dtype=float)
    return samples


def focus_surrogates(posterior: Posterior, *, if_rough: bool = False) -> None:
    """Refine any surrogates where the posterior is, and test them there.

    With `if_rough`, do so only if one is far from its tolerance over the whole box.
    """
    contexts = _contexts(posterior)
    errors = [each.error.max() for context in contexts for each in context.surrogates.values()]
    if not errors or (if_rough and max(errors) < _FAR_OUTSIDE_TOLERANCE):
        return
    found = cached_arrays("focus", key := posterior.fingerprint, lambda: _find_focus(posterior))
    focus = Focus(_from_rows(found["points"]), _from_rows(found["runs"]))
    for context in contexts:
        context.surrogates.trials[key] = found
        if context.surrogates.focus != focus:
            context.surrogates.refine(focus)
    posterior.log_likelihood(posterior.start)  # fits them, after which their points can go
    for context in contexts:
        context.surrogates.known.clear()
