"""The redshifts that place clusters and randoms along the line of sight.

This finds which spectra can be trusted, calibrates the photo-z errors on them, and gives each
sample's randoms their distances.
"""

from dataclasses import replace

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray
from scipy.spatial import KDTree

from clustercal import judgements
from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.catalogs import Catalogue
from clustercal.counting.cylinders import Located
from clustercal.counting.patches import nearest_patch
from clustercal.counting.points import (
    Points,
    blocks,
    mix_bits,
    random_keys,
    select_rows,
    unit_vectors,
)
from clustercal.data.samples import (
    N_TOP_HATS,
    fiducial_distance,
    fiducial_slope,
    first_guesses,
    occupied_range,
    smooth_shares,
)
from clustercal.measure.pairing import Paired
from clustercal.statistics.xi_rp_pi import RedshiftErrors

FEWEST_SPECTRA = 30  # They give the width of the errors to 13%; fewer are not used.
_SPECTRA_PER_ORDER = 300  # For each order of the offset's polynomial in z.
_SPECTRA_PER_SHELL = 100  # In each shell of redshift over which a mean is taken.
_MOST_SHELLS = 40  # More would only follow noise.

# A z_spec this close to the photo-z, in units of its error, may be a copy: 1.6% are so by chance.
_SAME = 0.02
_COARSEST_ROUNDING = 0.001  # of a column of redshifts
# An error below this is that of spectra: 600 km/s.
_SPECTROSCOPIC_ERROR = 0.002
_NEIGHBOURS = 8  # The nearest clusters that count as neighbours.
_CLOSE = 60.0  # Mpc; the pairs that make the core of the correlation
_FEWEST_PAIRS = 200  # Of neighbours. They give a correlation to 0.07.
_INNER, _OUTER = 20.0, 60.0  # Mpc across the line of sight: neighbours, and their background
_MOST_TESTED = 2000  # Discordant clusters. More would only take longer.

MIN_RANDOMS = 10_000  # for a sample. They cost nothing, and define the narrow bins of a rare one.
_RANDOMS_FOR_AREA = 500_000  # More would only take longer.
_PRIOR_PAIRS = 20  # A bin of redshift with fewer pairs of randoms takes mostly the mean area.
_MAX_REWEIGHTING = 10.0  # A few heavy randoms would add noise.
_KEYS = 2**32  # The number of values that a random key can take.
Keys = NDArray[np.uint32]


def has_spectrum(clusters: Catalogue) -> BoolArray:
    """Return the clusters that have a z_spec."""
    z_spec = clusters.z_spec
    return np.zeros(len(clusters), dtype=bool) if z_spec is None else np.isfinite(z_spec)


def _repeats_photoz(clusters: Catalogue) -> BoolArray:
    """Return the clusters whose z_spec is their z, if more are than chance would make."""
    has = has_spectrum(clusters)
    if not has.any():
        return has
    columns = clusters["z"], clusters["z_spec"][has]
    step = max(np.diff(np.unique(each)).min(initial=_COARSEST_ROUNDING) for each in columns)
    error = np.maximum(clusters["z_err"], 1e-6)
    tolerance = np.maximum(_SAME * error, 0.51 * step)
    same = np.abs(clusters["z_spec"] - clusters["z"]) <= tolerance
    by_chance = np.sum(np.minimum(2 * tolerance / (np.sqrt(2 * np.pi) * error), 1)[has])
    # The margin allows for errors that are stated twice too large.
    return same & (same.sum() > min(2 * by_chance + 3 * np.sqrt(by_chance), 0.9 * has.sum()))


def without_copied_spectra(clusters: Catalogue) -> Catalogue:
    """Return the clusters with no z_spec where that only repeats a photo-z.

    A column of best redshifts may be given as either. If it is `z`, every z_spec repeats it and the
    rest are missing, and those are real spectra. Where `z_err` says so too, it already holds them.
    """
    has, same = has_spectrum(clusters), _repeats_photoz(clusters)
    if np.sum(has & ~same) < 0.01 * has.sum() and not has.all():
        same &= clusters["z_err"] < _SPECTROSCOPIC_ERROR
    if not same.any():
        return clusters
    return replace(clusters, z_spec=np.where(same, np.nan, clusters["z_spec"]))


def _calibrators(clusters: Catalogue) -> Catalogue:
    """Return the clusters that have a spectrum, and a photo-z to compare with it."""
    usable = has_spectrum(clusters) & (clusters["z_err"] > 0)
    return clusters.select(usable & ~_repeats_photoz(clusters))


def _deviates(clusters: Catalogue) -> FloatArray:
    """Return z_spec - z, in units of the stated photo-z error."""
    return (clusters["z_spec"] - clusters["z"].astype(float)) / clusters["z_err"]


def _robust_spread(values: FloatArray) -> float:
    """Return the median absolute deviation, scaled to be a Gaussian's standard deviation."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def photoz_offset(clusters: Catalogue) -> Polynomial:
    """Return the mean of z_spec - z as a function of the photo-z; zero with too few spectra."""
    known = _calibrators(clusters)
    if len(known) < FEWEST_SPECTRA:
        return Polynomial([0.0])
    x = _deviates(known)
    spread = _robust_spread(x)
    known = known.select(np.abs(x - np.median(x)) <= judgements.CLIPPED_SIGMAS * spread)
    # Where the spectra end, only errors of one sign are left.
    margin = 2 * spread * known["z_err"]
    low, high = known["z_spec"].min(), known["z_spec"].max()
    inside = (known["z"] - margin > low) & (known["z"] + margin < high)
    known = known.select(inside | (inside.sum() < FEWEST_SPECTRA))
    z, order = known["z"].astype(float), min(len(known) // _SPECTRA_PER_ORDER, 2)
    domain = [z.min(), z.max() + 1e-6]
    return Polynomial.fit(z, known["z_spec"] - z, order, domain=domain, w=1 / known["z_err"])


def without_offset(clusters: Catalogue, offset: Polynomial) -> Catalogue:
    """Return the clusters with `offset` added to each photo-z."""
    if not offset.coef.any():
        return clusters
    z = clusters["z"].astype(float)
    return replace(clusters, z=z + offset(np.clip(z, *offset.domain)) * (clusters["z_err"] > 0))


def is_discordant(clusters: Catalogue) -> BoolArray:
    """Return the clusters whose two redshifts cannot both be right. Take out any offset first."""
    if len(known := _calibrators(clusters)) < FEWEST_SPECTRA:
        return np.zeros(len(clusters), dtype=bool)
    error = np.maximum(_robust_spread(_deviates(known)) * clusters["z_err"], _SPECTROSCOPIC_ERROR)
    difference = np.abs(clusters["z_spec"] - clusters["z"])
    return (difference > judgements.DISCORDANT_SIGMAS * error) & (clusters["z_err"] > 0)


def _spectra_are_at_fault(clusters: Catalogue, discordant: BoolArray) -> bool:
    """Say whether discordant clusters have more neighbours at their photo-z than at their z_spec.

    Neighbours are those within `_INNER` on the sky and two errors along the line of sight, less
    the number that the ring out to `_OUTER` would put there.
    """
    if discordant.sum() < FEWEST_SPECTRA:
        return False
    others = clusters.select(~discordant)
    tested = clusters.select(np.flatnonzero(discordant)[:: 1 + discordant.sum() // _MOST_TESTED])
    sky, chi = unit_vectors(others.points).T, fiducial_distance(others["z"])
    tree, directions = KDTree(sky), unit_vectors(tested.points).T
    reach = 2 * np.median(others["z_err"] * fiducial_slope(others["z"])) + _INNER

    def neighbours(z: FloatArray) -> float:
        total = 0.0
        for direction, distance in zip(directions, fiducial_distance(z), strict=True):
            if chi.min() < distance < chi.max():
                near = np.array(tree.query_ball_point(direction, _OUTER / distance), dtype=int)
                near = near[np.abs(chi[near] - distance) < reach]
                inner = np.sum(distance * np.linalg.norm(sky[near] - direction, axis=1) < _INNER)
                total += inner - (len(near) - inner) / ((_OUTER / _INNER) ** 2 - 1)
        return total

    # A spectrum beyond the sample's redshifts has no neighbours to show, so it is not judged.
    both = (tested["z_spec"] > others["z"].min()) & (tested["z_spec"] < others["z"].max())
    return neighbours(both * tested["z"]) > 2 * max(neighbours(both * tested["z_spec"]), 0)


def _core_and_tail(x: FloatArray) -> tuple[float, float, float]:
    """Fit two centred Gaussians by expectation-maximisation: core width, tail share, tail width."""
    core = max(_robust_spread(x), 1e-3)
    width, share = core * np.array([1.0, 3.0]), np.array([0.95, 0.05])
    for _ in range(200):
        exponent = -((x[:, np.newaxis] / width) ** 2) / 2
        weight = share / width * np.exp(exponent - exponent.max(axis=1, keepdims=True)) + 1e-300
        weight /= weight.sum(axis=1, keepdims=True)
        share = weight.mean(axis=0)
        width = np.sqrt(x**2 @ weight / weight.sum(axis=0)).clip(1e-3)
        # A tail much like the core could trade places with it.
        width[1] = max(width[1], 2 * width[0])
    return float(width[0]), float(share[1]), float(width[1])


def _neighbour_correlation(positions: FloatArray, values: FloatArray, reach: float) -> float:
    """Return the correlation of a quantity between near neighbours, or 0 with too few of them."""
    if values.std() == 0:
        return 0.0
    tree = KDTree(positions)
    distance, other = tree.query(positions, _NEIGHBOURS + 1, distance_upper_bound=reach)
    own, rank = np.nonzero(np.isfinite(distance[:, 1:]))
    if len(own) < 2 * _FEWEST_PAIRS:
        return 0.0
    scaled = (values - values.mean()) / values.std()
    return float(np.clip(np.mean(scaled[own] * scaled[other[own, rank + 1]]), 0, 1))


def _positions(clusters: Catalogue, z: FloatArray) -> FloatArray:
    return (unit_vectors(clusters.points) * fiducial_distance(z)).T


def _describe_spectra(clusters: Catalogue, sample: IntArray, placed: BoolArray) -> RedshiftErrors:
    """Say how the clusters that are `placed` by a spectrum vary with sample, redshift and sky."""
    weight, z = clusters["weight"], clusters["z"].astype(float)
    fraction = np.bincount(sample, weight * placed) / np.bincount(sample, weight)
    n_shells = int(np.clip(len(z) // _SPECTRA_PER_SHELL, 1, _MOST_SHELLS))
    shell = np.argsort(np.argsort(z, kind="stable")) * n_shells // len(z)
    trend_z, trend = (
        np.bincount(shell, weight * x) / np.bincount(shell, weight) for x in (z, placed)
    )
    errors, expected = RedshiftErrors(fraction, trend_z=trend_z, trend=trend), np.empty(len(z))
    for index in np.unique(sample).tolist():
        own = sample == index
        expected[own] = errors.spec_share(index, z[own], weight[own])
    patchiness = _neighbour_correlation(_positions(clusters, z), placed - expected, 2 * _CLOSE)
    return replace(errors, patchiness=patchiness)


def calibrate_errors(
    clusters: Catalogue, sample: IntArray, offset: Polynomial, guessed: bool
) -> RedshiftErrors:
    """Describe the redshifts of the measured clusters, whose photo-z still have the `offset`.

    `guessed` says that their errors are one number from the config.
    """
    original, clusters = clusters, without_copied_spectra(clusters)
    copied = float(np.mean(has_spectrum(original) & ~has_spectrum(clusters)))
    known, corrected = _calibrators(clusters), without_offset(clusters, offset)
    discordant = is_discordant(corrected) if len(known) else np.zeros(len(clusters), dtype=bool)
    kept = ~discordant | (np.bincount(sample, ~discordant) == 0)[sample]
    errors = _describe_spectra(clusters.select(kept), sample[kept], has_spectrum(clusters)[kept])
    errors = replace(errors, copied=copied, discordant=float(discordant.mean()))
    if len(known) < FEWEST_SPECTRA:
        share, width = judgements.USUAL_PHOTOZ_TAIL
        error = judgements.GUESSED_SCALE_ERROR if guessed else judgements.UNCHECKED_SCALE_ERROR
        errors = replace(errors, scale_error=error, correlation=judgements.USUAL_PHOTOZ_CORRELATION)
        return replace(errors, tail_fraction=share, tail_scale=width)
    x = _deviates(without_offset(known, offset))
    if _spectra_are_at_fault(corrected, discordant):
        # As many wrong spectra agree with the photo-z by chance as lie just beyond the limit.
        size = np.abs(x) / (judgements.DISCORDANT_SIGMAS * _robust_spread(x))
        unseen = np.sum((size > 1) & (size < 2)) / np.sum(size <= 1)
        errors = replace(errors, spec_fraction=errors.spec_fraction * (1 - min(unseen, 1)))
        known, x = known.select(size <= 1), x[size <= 1]
    scale, tail_fraction, tail_scale = _core_and_tail(x)
    clipped = np.clip(x / scale, -judgements.CLIPPED_SIGMAS, judgements.CLIPPED_SIGMAS)
    # Near the ends of the sample's range of photo-z, all errors at one true redshift lean one way.
    shell = np.argsort(np.argsort(known["z_spec"])) // _SPECTRA_PER_SHELL
    clipped -= (np.bincount(shell, clipped) / np.bincount(shell))[shell]
    return replace(
        errors,
        spectra=len(known),
        offset=float(np.mean(offset(np.clip(known["z"], *offset.domain)))),
        scale=scale,
        scale_error=float(np.hypot(len(known) ** -0.5, judgements.LEAST_SCALE_ERROR)),
        tail_fraction=tail_fraction,
        tail_scale=tail_scale,
        correlation=_neighbour_correlation(_positions(known, known["z_spec"]), clipped, _CLOSE),
    )


def randoms_in_slice(
    paired: Paired, index: int, keys: Keys, centres: FloatArray, multiple: int
) -> list[Located]:
    """Return the randoms of each of a slice's samples, at distances that follow its smooth n(z).

    `keys` come from `selection_keys`. A sample gets at most `multiple` randoms a cluster.

    Notes
    -----
    Randoms that copied the clusters' redshifts would copy their radial structure too, and so take
    it out of xi: the radial integral constraint (de Mattia & Ruhlmann-Kleider 2019).
    """
    samples, randoms = paired.bins.in_slice(index), paired.randoms
    clusters, in_slice = paired.clusters, np.isin(paired.sample, samples)
    richness, z, weight = (clusters[x][in_slice].astype(float) for x in ("richness", "z", "weight"))
    sample = paired.sample[in_slice]
    reach = occupied_range(z, (paired.bins.redshift[index], paired.bins.redshift[index + 1]))
    edges = np.linspace(*reach, N_TOP_HATS + 1)
    usable = randoms["weight"] > 0
    if randoms.z is not None:
        usable &= (randoms.z >= reach[0]) & (randoms.z < reach[1])
    groups = paired.serving[samples]
    short = np.min_scalar_type(len(usable))  # The least type that holds an index saves memory.
    distinct = np.unique(groups)
    pools = {x: np.flatnonzero(usable & (paired.group == x)).astype(short) for x in distinct}
    shape = np.diff(edges**3)
    # The patches of a limit give the area at each redshift themselves.
    if randoms.z is not None and not (paired.limit and len(paired.limit.names) > 1):
        shape *= _relative_area(randoms, np.concatenate([*pools.values()]), keys, edges, centres)
    if len(z):
        shape_of = first_guesses(richness, z, reach, weight, paired.limit, shape)

    located, start = [], 0.618 * index  # samples that share a pool take different parts of it
    for number, group in zip(samples, groups, strict=True):
        own, pool = sample == number, pools[group]
        wanted = max(multiple * int(own.sum()), MIN_RANDOMS) * own.any()
        rows = _some(pool, keys, wanted, start)
        start += len(rows) / max(len(pool), 1)
        if not len(rows):
            located.append(Located(select_rows(randoms.points, rows), np.zeros(0)))
            continue
        shape = shape_of(own)
        shares = smooth_shares(z[own], reach, weight[own], shape)
        quantile = np.empty(len(rows))
        for part in blocks(len(rows)):
            scrambled = mix_bits(keys[rows[part]].astype(np.uint64) + np.uint64(number * _KEYS))
            quantile[part] = (scrambled >> 12) / 2**52 + 2**-53
        weights = randoms["weight"][rows]
        if randoms.z is not None:
            weights = weights.astype(float)
            theirs = smooth_shares(randoms.z[rows], (edges[0], edges[-1]), weights, shape)
            _rank(randoms.z[rows], weights, quantile, edges, shares / np.maximum(theirs, 1e-300))
        below = np.append(0, np.cumsum(shares))
        distance = np.interp(quantile, below, fiducial_distance(edges))
        del quantile  # A slice may have tens of millions.
        located.append(Located(Points(randoms.ra[rows], randoms.dec[rows], weights), distance))
    return located


def selection_keys(randoms: Catalogue, seed: int) -> Keys:
    """Return the random numbers that choose randoms and their distances, whatever their order."""
    return random_keys(randoms.points, seed + 2 * _KEYS)  # apart from the patches' and the groups'


def _some(rows: IntArray, keys: Keys, wanted: int, start: float = 0.0) -> IntArray:
    """Return about so many of the rows: those whose keys follow a fraction `start` of them all."""
    if wanted >= len(rows):
        return rows
    return rows[keys[rows] - np.uint32(start % 1 * _KEYS) < _KEYS * int(wanted) // len(rows)]


def _rank(
    z: FloatArray, weight: FloatArray, quantile: FloatArray, edges: FloatArray, factor: FloatArray
) -> None:
    """Give randoms that have redshifts their weight and quantile in the clusters' smooth n(z).

    Both change in place. `quantile` comes in at random, to break ties. `factor` is that n(z) over
    the randoms' own smooth one, between the `edges`, and the weights take it out. What is left is
    structure, which goes when each random moves a few Mpc, in order; so depth is still followed.
    """
    factor = np.clip(factor, 1 / _MAX_REWEIGHTING, _MAX_REWEIGHTING)
    for part in blocks(len(z)):
        weight[part] *= factor[np.searchsorted(edges[1:-1], z[part], side="right")]
        quantile[part] = z[part] + 1e-6 * quantile[part]
    order, total, below = np.argsort(quantile), weight.sum(), 0.0
    for rows in (order[part] for part in blocks(len(z))):
        summed = np.cumsum(np.append(below, weight[rows]))
        quantile[rows], below = (summed[1:] - weight[rows] / 2) / total, summed[-1]


def _relative_area(
    randoms: Catalogue, rows: IntArray, keys: Keys, edges: FloatArray, centres: FloatArray
) -> FloatArray:
    """Return the area that the randoms cover in each bin of redshift, up to a factor.

    Where depth varies, n(z) has real steps that no smooth fit would follow. The chance that two
    randoms of one bin share a patch goes as one over that area, whatever their number. A sparse
    bin is drawn towards the mean.
    """
    rows = _some(rows, keys, _RANDOMS_FOR_AREA)
    patch = nearest_patch(select_rows(randoms.points, rows), centres)
    cell = np.searchsorted(edges[1:-1], randoms["z"][rows], side="right") * len(centres) + patch
    counts = np.bincount(cell, minlength=N_TOP_HATS * len(centres)).reshape(N_TOP_HATS, -1)
    together = (counts * (counts - 1)).sum(axis=1) / 2
    possible = counts.sum(axis=1) * (counts.sum(axis=1) - 1) / 2
    if not together.any():
        return np.ones(N_TOP_HATS)
    return (possible * together.sum() / possible.sum() + _PRIOR_PAIRS) / (together + _PRIOR_PAIRS)
