"""Hold a pipeline's surrogates to CAMB where its posterior is, before a chain and after it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import astuple
from functools import partial

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.surrogate import Emulator, Focus, train_emulator
from clustercal.cosmology.universe import Cosmologies, Cosmology, Universe
from clustercal.inference.chains import Chain
from clustercal.inference.ensemble import Ensemble
from clustercal.inference.fitting import first_walkers, guide_fitter
from clustercal.inference.posterior import Posterior
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.parts import Context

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

log = logging.getLogger("clustercal")


def _contexts(posterior: Posterior) -> list[Context]:
    return [each.model.context for each in posterior.surveys if each.model.context.is_emulated]


def _chi2_by(
    posterior: Posterior,
    points: FloatArray,
    source: Callable[[Context], Callable[[Cosmology], Universe]],
    label: str,
) -> FloatArray:
    """Return -2 ln L with no surrogates, from the universes that each survey's `source` gives."""
    with ExitStack() as stack:
        for context in _contexts(posterior):
            stack.enter_context(context.surrogates.bypass(source(context)))
        indices = progress(range(len(points)), f"Surrogate: check against {label}")
        return -2 * np.array([posterior.log_likelihood(points[index]) for index in indices])


def _camb(context: Context) -> Callable[[Cosmology], Universe]:
    tables = context.surrogates.z_max, context.k_max, context.total_matter
    return lambda cosmology: stored_universe(cosmology, *tables)


def _emulator(context: Context, runs: tuple[Cosmology, ...]) -> Emulator:
    return train_emulator(context.box(context.surrogates.z_max), runs)


def _emulated_chi2(
    posterior: Posterior, points: FloatArray, runs: tuple[Cosmology, ...]
) -> FloatArray:
    return _chi2_by(posterior, points, partial(_emulator, runs=runs), "its spectra")


def chi2_errors(posterior: Posterior, points: FloatArray) -> FloatArray:
    """Return -2 ln L of the surrogates less that of CAMB itself, at each point."""
    return -2 * posterior.log_likelihood(points) - _chi2_by(posterior, points, _camb, "CAMB")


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


def _as_rows(cosmologies: Sequence[Cosmology]) -> FloatArray:
    return np.array(list(map(astuple, cosmologies)), dtype=float)


def _from_rows(rows: FloatArray) -> tuple[Cosmology, ...]:
    return tuple(Cosmology(*(None if np.isnan(x) else x for x in row)) for row in rows.tolist())  # type: ignore[arg-type]


def _usual_error(found: FloatArray, better: FloatArray) -> float:
    """Return the difference that 95% of the points are within."""
    return float(np.quantile(np.nan_to_num(abs(found - better), nan=np.inf), 0.95, method="lower"))


def _further_runs(
    posterior: Posterior, points: FloatArray, near: list[Cosmology]
) -> tuple[tuple[Cosmology, ...], FloatArray]:
    """Run CAMB at cosmologies `near` the posterior until chi2 settles. Return those, and chi2."""
    context, runs = _contexts(posterior)[0], tuple[Cosmology, ...]()
    n_slow, chi2 = context.box().n_slow, _emulated_chi2(posterior, points, runs)
    while n_slow and (done := len((emulator := _emulator(context, runs)).runs)) < _most_runs(
        n_slow
    ):
        count = min(2 + n_slow * done // 12, _most_runs(n_slow) - done)
        runs += tuple(emulator.most_telling(near, count))
        before, chi2 = chi2, _emulated_chi2(posterior, points, runs)
        if (change := _usual_error(before, chi2)) <= 2 * _CHI2_TOLERANCE:
            break
        log.warning("Surrogate: %d more runs of CAMB changed chi2 by %.2g.", count, change)
    return runs, chi2


def _most_runs(n_slow: int) -> int:
    """Return the cap on runs of CAMB, for so many parameters that change its transfer function."""
    return min(12 + 8 * n_slow**2, _MOST_RUNS)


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
                exact = _emulated_chi2(posterior, tests, runs)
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
    return {"points": _as_rows(focus.points), "runs": _as_rows(focus.runs), **samples}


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
