"""Our sampler: an ensemble of walkers that learns the posterior's shape, and its convergence."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray
from scipy.fft import next_fast_len
from scipy.linalg import cho_factor, cho_solve
from scipy.special import ndtr

from clustercal.arrays import FloatArray, IntArray, inverse_of
from clustercal.errors import InputError

# --------------------------------------------------------------------------------------------------
# The guide: a polynomial copy of a posterior, whose gradient steers the sampler along curved
# degeneracies. It only proposes points. The true posterior accepts or refuses them, so a poor copy
# costs time, but cannot bias a chain.

# Takes points [point, parameter]. Returns their log posteriors, and then each theory vector.
Predict = Callable[[FloatArray], Sequence[FloatArray]]

_CUBIC_TERMS = 3  # for each parameter
# Points for each term of the polynomial: in its first fit, added by each later one, and at most.
_FIRST_POINTS, _NEW_POINTS, _MOST_POINTS = 2, 1, 8
# Points are drawn by this power of their largest deviation, since walkers stick where a tail is
# badly fitted.
_TAIL_POWER = 4
# The fit's points are samples plus this share of the difference of two others, so that no two
# are the same. So many candidates are drawn for each, since some leave the priors' ranges.
_JITTER, _CANDIDATES = 0.05, 6
_SPANNING_POINTS = 100  # whose theory vectors span all that the model can do near the posterior
# The longest trajectory, in standard deviations. Each walker's is a random part of it.
_LENGTH, _LEAST_PART = 4.8, 0.3
# The longest leap: in standard deviations, and in widths of the narrowest curved ridge.
_LEAP, _RIDGE_LEAP = 0.12, 1.2
_MOST_LEAPS = 60  # in a trajectory, which then costs about half as much as the true posterior
_SLOWING = 1 / 8  # a power of the curvature; 0 and 1 / 4 mixed more slowly on a deep survey
_MOST_BOUNCES = 20  # off the ends of the priors in one leap, beyond which the move is refused


def _whitened(theory: FloatArray, inverse_covariance: FloatArray) -> FloatArray:
    """Return theory vectors less their mean, in a few components with independent unit errors."""
    change = theory - theory.mean(axis=0)
    weighted = change[:_SPANNING_POINTS] @ inverse_covariance
    norms, axes = np.linalg.eigh(weighted @ change[:_SPANNING_POINTS].T)
    kept = norms > 1e-10 * abs(norms).max()
    return change @ (weighted.T @ axes[:, kept] / np.sqrt(norms[kept]))


def _least_squares(terms: FloatArray, values: FloatArray) -> FloatArray:
    """Return the coefficients [term, value]. A slight ridge settles any that are undetermined."""
    return cho_solve(cho_factor(terms.T @ terms + 1e-6 * np.eye(terms.shape[1])), terms.T @ values)


def _telling_triples(u: FloatArray, residuals: FloatArray) -> IntArray:
    """Return the indices [term, 3] of the products of three variables that best fit residuals."""
    size = u.shape[1]
    triples = np.array(list(combinations_with_replacement(range(size), 3)))
    gains = []
    for some in np.array_split(triples, size):
        a, b, c = u.T[some.T]
        products = a * b * c
        gains.append(np.sum((products @ residuals) ** 2, axis=1) / np.vecdot(products, products))
    return triples[np.argsort(-np.concatenate(gains))[: _CUBIC_TERMS * size]]


@dataclass(eq=False)
class Guide:
    """The copy, in the variables u = (point - centre) / scale.

    Notes
    -----
    ln P = f_0(u) - sum_k f_k(u)^2 / 2. The f_k, for k > 0, are the leading principal components of
    the theory vectors, in units of the data's errors. They change smoothly where ln P itself bends
    sharply. f_0 is all the rest, with the priors. Each is a polynomial:

    f_k = constant_k + linear_ik u_i + quadratic_ikj u_i u_j / 2 + cubic_tk u_a u_b u_c,

    summed over i, j and the `triples` t = (a, b, c). `points` are typical of the posterior, and
    `bounds` its limits. `known` has the points of the fit, and then what `Predict` gave for them.
    """

    points: FloatArray
    bounds: tuple[FloatArray, FloatArray]
    constant: FloatArray
    linear: FloatArray
    quadratic: NDArray[np.float32]
    cubic: FloatArray
    triples: IntArray
    known: list[FloatArray]

    def __post_init__(self) -> None:
        self.centre, self.scale = self.points.mean(axis=0), self.points.std(axis=0)
        self.axes = np.eye(len(self.centre))[self.triples.T]  # of each factor of a cubic term
        # Velocities have the points' covariance, but are slower across narrow ridges. Those show
        # in the gradient's variance: it is the mean curvature of ln P, here 1 for a Gaussian.
        root = np.linalg.cholesky(np.cov(self.points.T))
        curvature, directions = np.linalg.eigh(np.cov(root.T @ self.gradient(self.points).T))
        curvature = np.maximum(curvature, 1)
        speed = curvature**-_SLOWING
        self.root = root @ directions * speed
        self.covariance = self.root @ self.root.T
        self.leap = min(_LEAP, _RIDGE_LEAP / np.max(speed * np.sqrt(curvature)))

    @classmethod
    def fit(
        cls,
        predict: Predict,
        inverse_covariances: Sequence[FloatArray],
        bounds: tuple[FloatArray, FloatArray],
        samples: FloatArray,
        random: np.random.Generator,
        earlier: "Guide | None" = None,
    ) -> "Guide | None":
        """Fit the model near some samples [point, parameter], unless most of it is ruled out.

        The points of an `earlier` fit serve again.
        """
        size, (lower, upper) = samples.shape[1], bounds
        i, j = np.triu_indices(size)
        n_terms = len(i) + (1 + _CUBIC_TERMS) * size
        n_first = _FIRST_POINTS * n_terms
        count = _NEW_POINTS * n_terms if earlier else n_first
        base, first, second = random.choice(samples, (3, _CANDIDATES * count))
        near = base + _JITTER * (first - second)
        near = near[np.all((near > lower) & (near < upper), axis=1)]
        typical = near[:n_first]
        if len(near) < count or not np.ptp(typical, axis=0).all():
            return None
        centre, scale = typical.mean(axis=0), typical.std(axis=0)
        chance = np.max(abs(near - centre) / scale, axis=1) ** _TAIL_POWER
        points = random.choice(near, count, replace=False, p=chance / chance.sum())
        known = [points, *predict(points)]
        if (allowed := np.isfinite(known[1])).sum() < count / 2:
            return None
        known = [each[allowed] for each in known]
        if earlier:
            both = zip(known, earlier.known, strict=True)
            known = [np.concatenate(each)[: _MOST_POINTS * n_terms] for each in both]
        points, ln_p, *theories = known
        whitened = np.hstack(list(map(_whitened, theories, inverse_covariances)))
        components = whitened @ np.linalg.eigh(whitened.T @ whitened)[1][:, -size:]

        u = (points - centre) / scale
        rest = ln_p + np.vecdot(components, components) / 2
        values = np.column_stack([rest - rest.mean(), components])
        terms = np.column_stack([np.ones(len(u)), u, u[:, i] * u[:, j]])
        residuals = values - terms @ _least_squares(terms, values)
        triples = _telling_triples(u[:n_first], residuals[:n_first])
        found = _least_squares(np.column_stack([terms, u[:, triples].prod(axis=2)]), values)
        constant, linear, products, cubic = np.split(found, [1, 1 + size, terms.shape[1]])
        # In single precision, which is twice as quick.
        quadratic = np.zeros((size, found.shape[1], size), np.float32)
        quadratic[i, :, j] = products
        quadratic = quadratic + quadratic.T
        return cls(typical, bounds, constant, linear, quadratic, cubic, triples, known)

    def gradient(self, points: FloatArray) -> FloatArray:
        """Return that of ln P, indexed [point, parameter]."""
        u = ((points - self.centre) / self.scale).astype(np.float32)
        slopes = np.tensordot(u, self.quadratic, 1)  # of the quadratic terms, as [point, k, i]
        a, b, c = (u[:, each] for each in self.triples.T)
        f = self.constant + u @ self.linear + a * b * c @ self.cubic
        f += (slopes @ u[..., np.newaxis])[..., 0] / 2
        weights = np.column_stack([np.ones(len(u)), -f[:, 1:]])  # d ln P / df_k
        total = weights @ self.linear.T + (weights.astype(np.float32)[:, np.newaxis] @ slopes)[:, 0]
        of_cubic = weights @ self.cubic.T
        for others, axis in zip((b * c, a * c, a * b), self.axes, strict=True):
            total += of_cubic * others @ axis
        return total / self.scale

    def _drift(self, points: FloatArray, velocity: FloatArray, time: FloatArray) -> None:
        """Move points in straight lines that bounce off the ends of the ranges, in place."""
        rows = np.arange(len(points))
        for _ in range(_MOST_BOUNCES):
            moving = velocity[rows]
            waits = (np.where(moving > 0, *self.bounds[::-1]) - points[rows]) / moving
            wall, wait = waits.argmin(axis=1), waits.min(axis=1)
            points[rows] += np.minimum(wait, time)[:, np.newaxis] * moving
            hit = wait < time
            if not hit.any():
                return
            rows, wall, time = rows[hit], wall[hit], (time - wait)[hit]
            push = 2 * velocity[rows, wall] / self.covariance[wall, wall]
            velocity[rows] -= push[:, np.newaxis] * self.covariance[wall]
        points[rows] = np.nan

    def propose(
        self, walkers: FloatArray, random: np.random.Generator
    ) -> tuple[FloatArray, FloatArray]:
        """Return new points, and ln of the Hastings ratio, which is the kinetic energy lost.

        Notes
        -----
        Hamiltonian Monte Carlo, with leapfrog steps and walls (Neal 2011, Secs. 5.1 and 5.5). The
        steps are reversible and keep volumes under any force, so the copy's will do.
        """
        points, before = walkers.copy(), random.normal(size=walkers.shape)
        velocity = before @ self.root.T
        leap = self.leap * random.uniform(_LEAST_PART, 1, len(walkers))
        with np.errstate(all="ignore"):  # A trajectory that diverges is refused.
            for count in range(min(round(_LENGTH / self.leap), _MOST_LEAPS)):
                self._drift(points, velocity, leap if count else leap / 2)
                velocity += leap[:, np.newaxis] * self.gradient(points) @ self.covariance
            self._drift(points, velocity, leap / 2)
            after = velocity @ inverse_of(self.root).T
            ln_ratio = (np.vecdot(before, before) - np.vecdot(after, after)) / 2
        sound = np.isfinite(ln_ratio) & np.isfinite(points).all(axis=1)
        return np.where(sound[:, np.newaxis], points, walkers), np.where(sound, ln_ratio, -np.inf)


# --------------------------------------------------------------------------------------------------
# The test of convergence, the other moves, and the run itself.

EFFECTIVE_SAMPLES = 1000  # gives each mean to 3% of its error
MAX_STEPS = 20_000  # for each walker
# Autocorrelation times that are dropped after every walker has reached the posterior.
BURN_IN_TIMES = 5
# The least length of a chain, in those times. In a shorter one, R-hat cannot test the walkers.
LENGTH_IN_TIMES = 25
MAX_R_HAT = 1.05  # Gelman and Rubin's statistic, which is 1 where all parts of a chain agree
_APART_R_HAT = 1.5  # Above this the walkers may be in different modes, which a message should say.
NOTHING_FINITE = (
    "None of the points tried has a finite likelihood. Check the ranges in the values file, and "
    "run with -p runtime.sampler=test to see why."
)
SECONDS_BETWEEN_REPORTS = 5.0  # of the chain's progress
_FIRST_FIT, _BETWEEN_FITS = 100, 50  # steps before the proposal is fitted, and between refits
_DIFFERENTIAL_SHARE = 0.25  # of the steps; they keep the chain moving where the proposal is poor
# The acceptance rate to aim for. Longer steps seldom visit a curved posterior's tails.
_ACCEPTANCE = 0.45
# Each parameter is made nearly Gaussian by matching its quantiles at these standard deviations.
_SCORES = np.array([-2.0, -1.0, 0.0, 1.0, 2.0])
_FREEDOM = 5.0  # of the proposal's Student t: heavy tails, so that the posterior's own are visited
_LEAST_GAIN = 0.02  # the share of an axis' remaining variance that a shear must explain
_FIRST_GUIDE = 20  # steps before a guide is first fitted
# The factor by which the chain grows between its fits, if most of its moves fail, and otherwise.
_POOR_GUIDE_GROWTH, _GUIDE_GROWTH = 1.5, 2.5
_TRIAL_WORTH = 60  # The steps for which a trial chain's samples stand.
# The least and the most of the steps that follow a guide. Between them, the share is three times
# its acceptance rate, so a poor guide gives way to the other moves.
_GUIDED_SHARE = (0.1, 0.9)

# Takes samples [point, parameter], and any earlier guide, and fits a guide near them.
GuideFitter = Callable[[FloatArray, np.random.Generator, Guide | None], Guide | None]


@dataclass(frozen=True)
class Diagnosis:
    """Steps to discard, and per parameter the autocorrelation time in steps and the split R-hat."""

    burn_in: int
    kept: int
    walkers: int
    tau: FloatArray
    r_hat: FloatArray

    @property
    def ess(self) -> FloatArray:
        """The effective sample size of each parameter."""
        return self.kept * self.walkers / self.tau

    def problem(self, names: Sequence[str], effective_samples: float) -> str:
        """Return why the chain has not converged, or nothing if it has."""
        slowest, worst = int(np.argmax(self.tau)), int(np.argmax(self.r_hat))
        disagreement = (
            f"parts of the chain disagree on {names[worst]} "
            f"(R-hat {self.r_hat[worst]:.2f}, above {MAX_R_HAT})"
        )
        if self.kept < LENGTH_IN_TIMES * self.tau[slowest]:
            return (
                f"{names[slowest]} has run for {self.kept / self.tau[slowest]:.0f} of the "
                f"{LENGTH_IN_TIMES} autocorrelation times needed"
            ) + f", and {disagreement}" * bool(_APART_R_HAT < self.r_hat[worst] < np.inf)
        if self.ess[slowest] < effective_samples:
            return (
                f"{names[slowest]} has {self.ess[slowest]:.0f} of the "
                f"{effective_samples:.0f} effective samples needed"
            )
        return disagreement if self.r_hat[worst] > MAX_R_HAT else ""


def autocorrelation_time(chain: FloatArray) -> FloatArray:
    """Return the integrated time of a chain indexed [step, walker, parameter].

    It is that of the mean or of the spread, whichever is longer. A walker that never moved gives
    the chain's whole length.

    Notes
    -----
    Deviations are from the mean of all walkers. About each walker's own mean, as in emcee, a chain
    of 40 times would give one that is a quarter too short.
    """
    steps, size = len(chain), next_fast_len(2 * len(chain), real=True)
    tau = np.empty(chain.shape[2])
    for index, series in enumerate(chain.T):
        offsets = series - series.mean()
        transform = np.fft.rfft([offsets, abs(offsets) - abs(offsets).mean()], size)
        lagged = np.fft.irfft(np.vecdot(transform.mT, transform.mT).real, size)[:, :steps]
        with np.errstate(invalid="ignore", divide="ignore"):
            sums = np.max(2 * np.cumsum(lagged / lagged[:, :1], axis=1) - 1, axis=0)
        # Sokal's window, as in emcee: stop at the first lag that is five times the sum.
        ended = np.flatnonzero(np.arange(steps) >= 5 * sums)
        tau[index] = sums[ended[0] if len(ended) else -1]
    stuck = (np.ptp(chain, axis=0) == 0).any(axis=0)
    return np.where(stuck | ~np.isfinite(tau), len(chain), np.maximum(tau, 1.0))


def split_r_hat(chain: FloatArray) -> FloatArray:
    """Return Gelman and Rubin's statistic, over the two halves of every walker."""
    half = len(chain) // 2
    parts = np.concatenate([chain[:half], chain[half : 2 * half]], axis=1)
    within = parts.var(axis=0).mean(axis=0)
    return np.sqrt(1 + parts.mean(axis=0).var(axis=0, ddof=1) / np.maximum(within, 1e-300))


def diagnose(chain: FloatArray, log_posterior: FloatArray) -> Diagnosis:
    """Judge a chain indexed [step, walker, parameter].

    Burn-in lasts until every walker has reached the posterior's typical height, and then a few
    autocorrelation times more. It also outlasts the walkers' spreading out from their start, but
    never takes more than half of the chain.
    """
    steps, walkers, size = chain.shape
    if steps < 8:
        return Diagnosis(0, steps, walkers, np.full(size, float(steps)), np.full(size, np.inf))
    typical = np.quantile(log_posterior[steps // 2 :], 0.25, method="nearest")
    arrived = np.argmax(log_posterior >= typical, axis=0).max()
    settling = BURN_IN_TIMES * autocorrelation_time(chain[steps // 2 :]).max()
    spread = chain.std(axis=1)
    widened = np.argmax(spread >= np.median(spread[steps // 2 :], axis=0), axis=0).max()
    burn_in = min(int(max(arrived + settling, 1.5 * widened)), steps // 2)
    # A slow drift escapes those tests, but then a later start gives more effective samples.
    times = {x: autocorrelation_time(chain[x:]) for x in (burn_in, (burn_in + steps // 2) // 2)}
    burn_in = max(times, key=lambda start: (steps - start) / times[start].max())
    kept = chain[burn_in:]
    return Diagnosis(burn_in, len(kept), walkers, times[burn_in], split_r_hat(kept))


def differential_step(
    walkers: FloatArray, others: FloatArray, random: np.random.Generator
) -> FloatArray:
    """Move each walker by a part of the difference between two others.

    Notes
    -----
    Differential evolution (ter Braak 2006): x' = x + gamma (x_1 - x_2). For a Gaussian in d
    dimensions the best gamma is 2.38 / sqrt(2 d). We take 0.8 of that, with 10% of jitter.
    """
    count, size = walkers.shape
    first = random.integers(len(others), size=count)
    second = (first + random.integers(1, len(others), size=count)) % len(others)
    gamma = 0.8 * 2.38 / np.sqrt(2 * size) * random.normal(1, 0.1, (count, 1))
    return walkers + gamma * (others[first] - others[second])


def _piecewise_linear(
    x: FloatArray, knots: FloatArray, values: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Interpolate `values` [knot, parameter] at points `x`, and return ln of the Jacobian too."""
    piece, axis = (x[:, np.newaxis] > knots[1:-1]).sum(axis=1), np.arange(x.shape[1])
    slope = (np.diff(values, axis=0) / np.diff(knots, axis=0))[piece, axis]
    return values[piece, axis] + slope * (x - knots[piece, axis]), np.log(slope).sum(axis=1)


# (axis, a, b, slope): takes slope times the product of axes a and b from a third; volumes stay.
_Shear = tuple[int, int, int, float]


def _straighten(x: FloatArray) -> list[_Shear]:
    """Take the strongest curved degeneracies out of samples, in place, and return how."""
    a, b = np.triu_indices(x.shape[1])
    axes = np.arange(x.shape[1])[:, np.newaxis]
    centred, products = x - x.mean(axis=0), (x.T[a] * x.T[b])
    crossed, norm = centred.T @ products.T, len(x) * products.var(axis=1)
    shears: list[_Shear] = []
    while len(shears) < x.shape[1]:
        precision = inverse_of(centred.T @ centred + 1e-9 * np.eye(x.shape[1]))
        # Of each product with what the other axes leave unexplained of each axis.
        overlap = precision @ crossed / np.diag(precision)[:, np.newaxis]
        gain = overlap**2 / norm * np.diag(precision)[:, np.newaxis] * (axes != a) * (axes != b)
        axis, pair = np.unravel_index(np.argmax(gain), gain.shape)
        if gain[axis, pair] < _LEAST_GAIN:
            break
        slope = float(overlap[axis, pair] / norm[pair])
        shears.append((int(axis), a[pair], b[pair], slope))
        x[:, axis] -= slope * products[pair]
        # Only the terms with that axis have changed.
        changed = (a == axis) | (b == axis)
        centred[:, axis] = x[:, axis] - x[:, axis].mean()
        products[changed] = new = x.T[a[changed]] * x.T[b[changed]]
        crossed[:, changed], norm[changed] = centred.T @ new.T, len(x) * new.var(axis=1)
        crossed[axis] = products @ centred[:, axis]
    return shears


class Proposal:
    """A proposal distribution that is fitted to the posterior.

    Two changes of variable bring the samples close to a Student t. Each parameter's `quantiles`
    are mapped to the `scores` of a unit Gaussian, and then `shears` straighten curved degeneracies.
    The t distribution has this `mean`, and `root` is the Cholesky factor of its scale matrix.
    """

    def __init__(self, samples: FloatArray, quantiles: FloatArray) -> None:
        self.quantiles = quantiles
        self.scores = np.broadcast_to(_SCORES[:, np.newaxis], quantiles.shape)
        mapped = np.clip(_piecewise_linear(samples, quantiles, self.scores)[0], -4, 4)
        self.shears = _straighten(mapped)
        scale = np.cov(mapped.T) + 1e-12 * np.eye(samples.shape[1])
        self.mean, self.root = mapped.mean(axis=0), np.linalg.cholesky(scale).T.astype(float)
        self.whitening = inverse_of(self.root)

    def propose(
        self, walkers: FloatArray, step_size: float, random: np.random.Generator
    ) -> tuple[FloatArray, FloatArray]:
        """Return new points, and ln of the Hastings ratio. At `step_size` 1 they are independent.

        Notes
        -----
        The t-preconditioned Crank-Nicolson step of Grumitt, Karamanis & Seljak (2024), which
        leaves this distribution unchanged.
        """
        count, size = walkers.shape
        mapped, ln_slope = _piecewise_linear(walkers, self.quantiles, self.scores)
        for axis, a, b, slope in self.shears:
            mapped[:, axis] -= slope * mapped[:, a] * mapped[:, b]
        old = (mapped - self.mean) @ self.whitening
        before = _FREEDOM + np.vecdot(old, old)
        width = step_size * np.sqrt(before / random.chisquare(size + _FREEDOM, count))
        new = np.sqrt(1 - step_size**2) * old + width[:, np.newaxis] * random.normal(size=old.shape)
        mapped = self.mean + new @ self.root
        for axis, a, b, slope in reversed(self.shears):
            mapped[:, axis] += slope * mapped[:, a] * mapped[:, b]
        points, ln_back = _piecewise_linear(mapped, self.scores, self.quantiles)
        fall = (size + _FREEDOM) / 2 * np.log((_FREEDOM + np.vecdot(new, new)) / before)
        return points, fall + ln_slope + ln_back


def default_walkers(size: int, guided: bool = False) -> int:
    """Return enough walkers for `size` parameters. With a guide they need only span them all."""
    return max(32, size + 12 if guided else 2 * size + 8)


@dataclass
class _Walkers:
    """Where the walkers are, their rows from `evaluate`, and how they move."""

    evaluate: Callable[[FloatArray], FloatArray]
    points: FloatArray
    rows: FloatArray
    random: np.random.Generator
    proposal: Proposal | None = None
    step_size: float = 0.7
    accepted: list[float] = field(default_factory=list)
    guide: Guide | None = None
    guided: list[float] = field(default_factory=list)  # the acceptance rates with this guide

    def learn(self, samples: FloatArray) -> None:
        """Fit the proposal to past samples. It settles as they grow, so the chain stays true."""
        quantiles = np.quantile(samples, ndtr(_SCORES), axis=0)
        samples_differ = np.all(np.diff(quantiles, axis=0) > 0)
        self.proposal = Proposal(samples, quantiles) if samples_differ else None
        if self.accepted:
            change = np.exp(2 * (np.mean(self.accepted) - _ACCEPTANCE))
            self.step_size, self.accepted = float(np.clip(self.step_size * change, 0.02, 1)), []

    def _try(self, which: IntArray, points: FloatArray, ln_ratio: FloatArray | float) -> float:
        rows = self.evaluate(points)
        needed = self.rows[which, 0] - ln_ratio - self.random.exponential(size=len(which))
        taken = rows[:, 0] > needed
        self.points[which[taken]], self.rows[which[taken]] = points[taken], rows[taken]
        return float(taken.mean())

    def step(self) -> None:
        """Offer each walker one move. The differential ones assume nothing about the shape."""
        order = self.random.permutation(len(self.points))
        if self.guide and self.random.random() < np.clip(3 * np.mean(self.guided), *_GUIDED_SHARE):
            move = self.guide.propose(self.points[order], self.random)
            self.guided.append(self._try(order, *move))
        elif self.proposal and self.random.random() > _DIFFERENTIAL_SHARE:
            move = self.proposal.propose(self.points[order], self.step_size, self.random)
            self.accepted.append(self._try(order, *move))
        else:
            for half, others in ((order[::2], order[1::2]), (order[1::2], order[::2])):
                points = differential_step(self.points[half], self.points[others], self.random)
                self._try(half, points, 0.0)


@dataclass
class Ensemble:
    """A run of the sampler. To resume, fill `positions` and `log_posteriors` with past steps.

    `evaluate` takes points indexed [point, parameter] and returns rows that start with the log
    posterior; any further columns are carried along. With `fit_guide`, most moves follow a `Guide`.
    The moves are fitted from the start to any samples of a `trial` chain, [point, parameter].
    """

    evaluate: Callable[[FloatArray], FloatArray]
    names: Sequence[str]
    seed: int = 1
    effective_samples: int = EFFECTIVE_SAMPLES
    max_steps: int = MAX_STEPS
    report: Callable[[str], None] = print
    fit_guide: GuideFitter | None = None
    trial: FloatArray | None = None
    positions: list[FloatArray] = field(default_factory=list)
    log_posteriors: list[FloatArray] = field(default_factory=list)

    def diagnosis(self) -> Diagnosis:
        """Judge the steps so far."""
        return diagnose(np.array(self.positions), np.array(self.log_posteriors))

    def problem(self) -> str:
        """Return why the run has not converged, or nothing if it has."""
        if not self.positions:
            return "it has no samples"
        return self.diagnosis().problem(self.names, self.effective_samples)

    def _recent(self) -> FloatArray:
        """Return samples from the second half of the run, and at first some of the trial's."""
        step = len(self.positions)
        recent = self.positions[step // 2 :: 1 + step // 200]
        if self.trial is not None and step < _TRIAL_WORTH:
            recent.append(self.trial[len(self.trial) * step // _TRIAL_WORTH :])
        return np.concatenate(recent)

    def steps(self, start: FloatArray) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield the walkers' positions and their rows from `evaluate`, until done or capped."""
        walkers, size = start.shape
        if walkers < (size if self.fit_guide else 2 * size) + 2:
            raise InputError(
                f"{walkers} walkers are too few for {size} parameters. Use {default_walkers(size)}."
            )
        # A resumed run must not repeat the random numbers of its first part.
        random = np.random.default_rng([self.seed, len(self.positions)])
        moving = _Walkers(self.evaluate, start.copy(), self.evaluate(start), random)
        reported, status, next_fit = time.monotonic(), "", 0
        guided_at, worth = 0, 0 if self.trial is None else _TRIAL_WORTH
        while len(self.positions) < self.max_steps and (status := self.problem()):
            done = len(self.positions)
            for step in range(done, min(done + max(_BETWEEN_FITS, done // 20), self.max_steps)):
                if (worth or step >= _FIRST_FIT) and step >= next_fit:
                    moving.learn(self._recent())
                    next_fit = step + max(_BETWEEN_FITS, step // 5)
                is_poor = sum(moving.guided) <= len(moving.guided) / 2
                growth = _POOR_GUIDE_GROWTH if is_poor else _GUIDE_GROWTH
                if self.fit_guide and step + worth >= max(_FIRST_GUIDE, growth * guided_at):
                    moving.guide = self.fit_guide(self._recent(), random, moving.guide)
                    moving.guided, guided_at = [1.0], step + worth
                moving.step()
                self.positions.append(moving.points.copy())
                self.log_posteriors.append(moving.rows[:, 0].copy())
                yield self.positions[-1], moving.rows.copy()
                if time.monotonic() > reported + SECONDS_BETWEEN_REPORTS:
                    reported = time.monotonic()
                    self.report(f"Step {len(self.positions)}" + f": {status}" * (done > 0))
            if not np.isfinite(moving.rows[:, 0]).any():
                raise InputError(NOTHING_FINITE)
