"""A polynomial copy of a posterior, whose gradient steers the sampler along curved degeneracies.

The copy only proposes points. The true posterior accepts or refuses them, so a poor copy costs
time, but cannot bias a chain.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

from clustercal.arrays import FloatArray, IntArray, inverse_of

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
        count = (_NEW_POINTS if earlier else _FIRST_POINTS) * n_terms
        base, first, second = random.choice(samples, (3, _CANDIDATES * count))
        near = base + _JITTER * (first - second)
        near = near[np.all((near > lower) & (near < upper), axis=1)]
        typical = near[: _FIRST_POINTS * n_terms]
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
        triples = _telling_triples(
            u[: _FIRST_POINTS * n_terms], residuals[: _FIRST_POINTS * n_terms]
        )
        found = _least_squares(np.column_stack([terms, u[:, triples].prod(axis=2)]), values)
        constant, linear, products, cubic = np.split(found, [1, 1 + size, terms.shape[1]])
        # In single precision, which is twice as quick.
        quadratic = np.zeros((size, found.shape[1], size), np.float32)
        quadratic[i, :, j] = products
        return cls(
            typical, bounds, constant, linear, quadratic + quadratic.T, cubic, triples, known
        )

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
