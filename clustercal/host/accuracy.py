"""Hold a pipeline's surrogates to CAMB where its posterior is, before a chain and after it."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.surrogate import Focus
from clustercal.cosmology.universe import Cosmologies, Cosmology
from clustercal.inference.chains import Chain
from clustercal.inference.ensemble import Ensemble
from clustercal.inference.fitting import starting_ball
from clustercal.inference.posterior import Posterior
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.parts import Context

CHECKED_POINTS = 4
# A few points must be well within the bound of 0.1 in chi2, if 95% of all are to be.
_TRIAL_POINTS, _TRIAL_ALLOWED = 6, 0.06
_ROUNDS, _MOST_POINTS = 3, 1500
_BLOCK, _MOST_BLOCKS = 150, 20  # steps of the trial chain
_STILL_SPREADING = 1.15
_WIDER = (1.1, 1.4, 2.0)  # The trial chain is short, and the tails matter too.
_FAR_OUTSIDE_TOLERANCE = 3.0

log = logging.getLogger("clustercal")


def _contexts(posterior: Posterior) -> list[Context]:
    return [each.model.context for each in posterior.surveys if each.model.context.is_emulated]


def chi2_errors(posterior: Posterior, points: FloatArray) -> FloatArray:
    """Return -2 ln L of the surrogates less that of CAMB itself, at each point."""
    with ExitStack() as stack:
        for context in _contexts(posterior):
            stack.enter_context(context.surrogates.bypass())
        indices = progress(range(len(points)), "Surrogate: check against CAMB")
        exact = np.array([posterior.log_likelihood(points[index]) for index in indices])
    return 2 * (exact - posterior.log_likelihood(points))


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
    )
    for step, _ in enumerate(run.steps(start), 1):
        if step % _BLOCK == 0 and step > 2 * _BLOCK:
            last = [slice(-2 * _BLOCK, -_BLOCK), slice(-_BLOCK, None)]
            before, now = (np.median(run.log_posteriors[each]) for each in last)
            narrow, wide = (np.std(run.positions[each], axis=(0, 1)) for each in last)
            if abs(now - before) < 1.5 and np.all(wide < _STILL_SPREADING * narrow):
                break
    return np.array(run.positions[-2 * _BLOCK :])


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


def _find_focus(posterior: Posterior) -> Arrays:
    """Refit the surrogates about a trial chain, until they give CAMB's chi2 along it."""
    contexts, focus, random = _contexts(posterior), Focus(), np.random.default_rng(1)
    box, walkers = contexts[0].box(), starting_ball(posterior, random)
    log.warning("Surrogate: finding the posterior, to refine it there. This is done once.")
    for trial in range(_ROUNDS):
        steps = _trial_chain(posterior, walkers, trial)
        walkers, points = steps[-1], np.unique(steps.reshape(-1, walkers.shape[1]), axis=0)
        points = random.permutation(points)[:_MOST_POINTS]
        points = points[np.isfinite(posterior.log_likelihood(points))]
        near = _cosmologies(posterior, contexts[0], points[_TRIAL_POINTS:])
        # The polynomials are the likelier fault, and the cheaper to mend.
        runs = near[: trial * 4 * box.n_slow]
        count = (2 + trial) * (5 + 4 * len(box.varied) ** 2)
        focus = Focus(tuple(near[:count]), (*focus.runs, *runs))
        for context in contexts:
            context.surrogates.refine(focus)
        if trial == _ROUNDS - 1:
            break
        error = np.abs(chi2_errors(posterior, points[:_TRIAL_POINTS])).max()
        if error <= _TRIAL_ALLOWED:
            break
        log.warning("Surrogate: chi2 is still off by up to %.2g. Refining it again.", error)
    return {"points": _as_rows(focus.points), "runs": _as_rows(focus.runs)}


def focus_surrogates(posterior: Posterior, *, if_rough: bool = False) -> None:
    """Refine any surrogates where the posterior is, and test them there.

    With `if_rough`, do so only if one is far from its tolerance over the whole box.
    """
    contexts = _contexts(posterior)
    errors = [each.error.max() for context in contexts for each in context.surrogates.values()]
    if not errors or (if_rough and max(errors) < _FAR_OUTSIDE_TOLERANCE):
        return
    found = cached_arrays("focus", posterior.fingerprint, lambda: _find_focus(posterior))
    focus = Focus(_from_rows(found["points"]), _from_rows(found["runs"]))
    for context in contexts:
        if context.surrogates.focus != focus:
            context.surrogates.refine(focus)
