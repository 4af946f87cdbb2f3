"""From a shear catalogue to stacks of DeltaSigma, with their boost factors and null tests."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from clustercal.arrays import BoolArray, FloatArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.columns import Columns
from clustercal.catalogs.lensing import MAX_PROFILE_ROWS, LensingFiles, effective_number, sky_area
from clustercal.catalogs.sources import (
    PIECE_SIZE,
    Distributions,
    ShearFiles,
    SourceReader,
    read_distributions,
)
from clustercal.catalogs.tables import CACHED_ROWS
from clustercal.counting import shears
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.counting.patches import nearest_centres
from clustercal.counting.points import Points, random_keys, unit_vectors
from clustercal.counting.shears import CROSS, N_SUMS, RESPONSE, TANGENTIAL, VARIANCE, Lenses
from clustercal.counting.workers import Workers
from clustercal.data import make_nodes
from clustercal.data.samples import fiducial_distance
from clustercal.errors import InputError
from clustercal.statistics import lensing as records
from clustercal.statistics.lensing import inverse_critical_density, mean_radius, source_plane

# Distances are interpolated on this grid, to a part in 1e7. It also bins the sources' redshifts.
_Z_STEP = 0.0005
_Z = np.arange(0, 20 + _Z_STEP, _Z_STEP)
# The redshift distributions are kept at so many points at most, for the means over a stack.
_COARSE_STEP = 20
# The sums that all patches, stacks and annuli may have together: 400 MB.
_MOST_SUMS = 50_000_000
# A signal counts as found beyond so many standard deviations.
_SIGNIFICANT = 3.0
# Another sign convention must fit better by this much in chi2. Pure noise does so once in 500.
_BETTER_CONVENTION = 12.0
# The boost factors' jackknife is shrunk by this share towards its diagonal, to stay invertible.
_SHRINKAGE = 0.05
_PROGRESS = "Stacking the shears: {n:,.0f} sources in {elapsed}"


class Lensed(NamedTuple):
    """One stack's ranges, its clusters, and random points with the same redshifts."""

    z_range: tuple[float, float]
    richness_range: tuple[float, float]
    clusters: Catalogue
    randoms: Catalogue


def matched_randoms(clusters: Catalogue, randoms: Catalogue, most: int, seed: int) -> Catalogue:
    """Return as many randoms for each cluster, with its redshift and with its weight among them.

    The weight of a pair changes steeply with redshift, so the boost factor needs the same
    redshifts on both sides. Randoms that have their own keep their rank in redshift.
    """
    each = max(min(most, len(randoms) // len(clusters)), 1)
    rows = np.argsort(random_keys(randoms.points, seed), kind="stable")
    rows = np.resize(rows, each * len(clusters))
    if randoms.z is not None:
        rows = rows[np.argsort(randoms.z[rows], kind="stable")]
    owner = np.repeat(np.lexsort((clusters.dec, clusters["z"])), each)
    weight = randoms["weight"][rows].astype(float) * clusters["weight"][owner]
    weight *= clusters["weight"].sum(dtype=float) / weight.sum()
    return Catalogue(randoms.ra[rows], randoms.dec[rows], weight, clusters["z"][owner])


@dataclass(frozen=True)
class Geometry:
    """Distances to `_Z` for the `assumed` Omega_m and h, and the n(z) of any bins of sources.

    `gap` is the least redshift between a lens and a source, or a bin's mean.
    """

    assumed: tuple[float, float]
    chi: FloatArray
    bins: Distributions | None
    gap: float

    def distance(self, z: FloatArray) -> FloatArray:
        """Return comoving distances in Mpc, which are never quite 0."""
        steps = np.clip(z, 1e-6, _Z[-2], dtype=float) * (1 / _Z_STEP)
        below = steps.astype(int)
        nearer = self.chi.take(below)
        return nearer + (steps - below) * (self.chi[1:].take(below) - nearer)

    def inverse_critical(self, z_lens: FloatArray, z_source: FloatArray) -> FloatArray:
        """Return 1 / Sigma_crit in physical pc^2 / Msun, indexed [lens, source]."""
        z = z_lens[:, np.newaxis]
        return np.maximum(inverse_critical_density(z, self.distance(z), self.distance(z_source)), 0)

    def of_bins(self, z_lens: FloatArray, shift: float = 0.0, power: int = 1) -> FloatArray:
        """Return each bin's mean of a power of 1 / Sigma_crit, indexed [lens, bin].

        It is 0 where the bin lies too near to be used.
        """
        assert self.bins is not None
        z, share = self.bins
        means = [
            self.inverse_critical(part, z + shift) ** power @ share.T
            for part in np.array_split(z_lens, 1 + len(z_lens) * len(z) // 1_000_000)
        ]
        return np.vstack(means) * (share @ z > z_lens[:, np.newaxis] + self.gap)


def source_geometry(shear: ShearFiles, lensing: LensingFiles) -> Geometry:
    """Read any n(z). One plane of sources is a bin with one redshift."""
    bins = None
    if shear.nz:
        bins = read_distributions(shear.nz, shear.nz_table)
    elif lensing.source_z:
        bins = Distributions(np.array(lensing.source_z), np.ones((1, 1)))
    return Geometry(lensing.assumed, fiducial_distance(_Z, *lensing.assumed), bins, shear.z_gap)


def check_sources(shear: ShearFiles, lensing: LensingFiles, n_stacks: int) -> None:
    """Refuse what would otherwise stop a measurement only after all its other statistics."""
    if n_stacks * (n_annuli := len(lensing.annuli) - 1) > MAX_PROFILE_ROWS:
        raise InputError(
            f"{n_stacks} stacks of {n_annuli} annuli make over {MAX_PROFILE_ROWS:,} rows. Use "
            "fewer [bins] or [lensing] r_edges."
        )
    bins = source_geometry(shear, lensing).bins
    n_bins = len(bins.share) if bins else 0
    for key in ("m", "m_error", "z_error"):
        shear.for_each_bin(key, max(n_bins, 1))
    with closing(SourceReader(shear, n_bins).chunks(shear.files[0])) as chunks:
        next(chunks, None)


class Sums(NamedTuple):
    """What a pass over the sources gives.

    `pairs` is indexed [patch, catalogue of lenses, annulus, sum], and `responses` holds the
    sources' total weight times response in each bin, or at each of `_Z`. `shapes` is the reader's.
    """

    pairs: FloatArray
    responses: FloatArray
    n_sources: int
    notes: tuple[str, ...] = ()
    shapes: tuple[tuple[str, bool], ...] = ()


def sum_pairs(
    catalogues: Sequence[Catalogue],
    shear: ShearFiles,
    geometry: Geometry,
    r_edges: FloatArray,
    centres: FloatArray,
    workers: Workers,
) -> Sums:
    """Read the sources, and sum their shears about each catalogue of lenses.

    Every rank reads all the pieces and sums its share of them. They are added in their own order,
    so the result does not depend on the number of ranks.
    """
    shape = (len(centres), len(catalogues), len(r_edges) - 1, N_SUMS)
    if np.prod(shape) > _MOST_SUMS:
        raise InputError(
            f"{shape[0]:,} patches, {shape[1] // 2} stacks and {shape[2]} annuli are too many "
            "together. Lower [jackknife] patches, or use fewer [bins] or [lensing] r_edges."
        )
    lenses = _lenses(catalogues, geometry, r_edges, centres, workers)
    bias = 1 + shear.for_each_bin("m", len(lenses.strength))
    reader = SourceReader(shear, len(bias) if geometry.bins else 0)
    sources = shears.Sources(PIECE_SIZE + CACHED_ROWS)
    size = workers.comm.size if workers.comm else 1
    total, own = Sums(np.zeros(shape), np.zeros(len(bias) if geometry.bins else len(_Z)), 0), None

    def with_round(total: Sums, own: Sums | None) -> Sums:
        for part in filter(None, workers.comm.allgather(own) if workers.comm else [own]):
            pairs, responses = total.pairs + part.pairs, total.responses + part.responses
            total = Sums(pairs, responses, total.n_sources + part.n_sources)
        return total

    def sum_piece(piece: Iterator[Columns], advance: Callable[[int], Any]) -> Sums:
        pairs, responses, sources.size = np.zeros(shape), np.zeros_like(total.responses), 0
        for chunk in piece:
            label, weight = chunk["bin"], chunk["weight"]
            response, nearness = chunk["response"] * bias[label], np.zeros(len(label))
            place = label if geometry.bins else (chunk["z"] / _Z_STEP).astype(int)
            if not geometry.bins:
                nearness = 1 / geometry.distance(chunk["z"])
            responses += np.bincount(place, weight * response, len(responses))
            points = Points(chunk["ra"], chunk["dec"], weight)
            sources.add(points, label, chunk["e1"], chunk["e2"], response, nearness)
        shears.sum_shears(lenses, sources, pairs, workers, advance)
        return Sums(pairs, responses, sources.size)

    with tqdm(bar_format=_PROGRESS, delay=2, mininterval=1, disable=workers.rank > 0) as bar:
        for number, piece in enumerate(reader.pieces()):
            if number % size == workers.rank:
                own = sum_piece(piece, bar.update)
            if number % size == size - 1:
                total, own = with_round(total, own), None
                bar.update(total.n_sources - bar.n)
        total = with_round(total, own)
    _check_responses(total, shear, geometry)
    lost: Counter[str] = Counter()
    for each in reader.dropped:
        lost[each.reason.replace("shear", "sources", 1)] += each.count
    dropped = (f"Dropped: {count:,} {reason}" for reason, count in lost.items() if count)
    notes = reader.note, *dropped, f"{total.n_sources:,} sources"
    return total._replace(notes=notes, shapes=reader.shapes)


def _lenses(
    catalogues: Sequence[Catalogue],
    geometry: Geometry,
    r_edges: FloatArray,
    centres: FloatArray,
    workers: Workers,
) -> Lenses:
    """Return the lenses, with a group for each catalogue."""
    ra, dec, weight, z = (
        np.concatenate([each[name] for each in catalogues], dtype=np.float64)
        for name in ("ra", "dec", "weight", "z")
    )
    group = np.repeat(np.arange(len(catalogues)), list(map(len, catalogues)))
    patch = nearest_centres(Points(ra, dec, weight), centres, workers)
    order = np.lexsort((dec, group, patch))
    points, z = Points(ra[order], dec[order], weight[order]), z[order]
    xyz, chi = np.ascontiguousarray(unit_vectors(points).T), geometry.distance(z)
    chords = 2 * np.sin(np.minimum(np.outer((1 + z) / chi, r_edges), np.pi) / 2)
    common = xyz, patch[order].astype(np.int64), group[order], points.weight, chords, chi
    if geometry.bins is None:
        distant = inverse_critical_density(z, chi, np.array([[np.inf]]))
        return Lenses(*common, distant, 1 / geometry.distance(z + geometry.gap))
    distinct, index = np.unique(z, return_inverse=True)
    return Lenses(*common, geometry.of_bins(distinct)[index].T.copy(), np.ones(len(z)))


def _check_responses(total: Sums, shear: ShearFiles, geometry: Geometry) -> None:
    if not total.responses.sum() > 0:
        raise InputError(
            f"{shear.files[0]}: the sources have no weight, or a negative mean response. Check "
            "[shear] weight and response."
        )
    if geometry.bins and not (total.responses[-1] or shear.first_bin):
        raise InputError(
            f"{shear.files[0]}: no source lies in the last bin of {shear.nz}, so its bins may "
            "count from 0. Set [shear] first_bin to 0 or 1."
        )


class Estimate(NamedTuple):
    """Values indexed [..., stack, annulus], with a first axis of patches left out in `without`."""

    value: FloatArray
    without: FloatArray

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.without - other.without)

    def covariance(self, rows: BoolArray) -> FloatArray:
        """Return the jackknife covariance of some values."""
        return jackknife_covariance(self.without[:, rows])


@np.errstate(divide="ignore", invalid="ignore")
def _ratio(top: FloatArray, bottom: FloatArray) -> Estimate:
    """Divide two sums over patches. It is 0 with no pairs, and stays if one patch has them all."""
    whole_top, whole = top.sum(axis=0), bottom.sum(axis=0)
    value = np.where(whole > 0, whole_top / whole, 0)
    rest = whole - bottom
    return Estimate(value, np.where(rest > 1e-9 * abs(whole), (whole_top - top) / rest, value))


def stack_shears(
    stacks: Sequence[Lensed],
    shear: ShearFiles,
    lensing: LensingFiles,
    centres: FloatArray,
    workers: Workers,
) -> tuple[records.Profiles, list[str]]:
    """Return the profiles, with shape noise alone as their covariance, and any cautions.

    Notes
    -----
    DeltaSigma = sum(w e_t / Sigma_crit) / sum(w R / Sigma_crit^2), for the pairs' weight w and the
    sources' response R, less the same about random points (Singh et al. 2017). The boost factor is
    that denominator per cluster, over the same per random point. The jackknife leaves out the
    lenses of one patch at a time.
    """
    geometry, edges = source_geometry(shear, lensing), lensing.annuli
    catalogues = [each.clusters for each in stacks] + [each.randoms for each in stacks]
    sums = sum_pairs(catalogues, shear, geometry, edges, centres, workers)
    clusters, randoms = np.split(sums.pairs, 2, axis=1)

    def about(pairs: FloatArray, factors: FloatArray) -> Estimate:
        return _ratio(pairs @ factors, pairs[..., RESPONSE])

    def signal(factors: FloatArray) -> Estimate:
        return about(clusters, factors) - about(randoms, factors)

    behind = [_sources_behind(each.clusters, geometry, sums) for each in stacks]
    planes, trends = zip(*behind, strict=True)
    is_behind = np.array([x.z_range[1] < z for x, z in zip(stacks, planes, strict=True)])
    totals = np.array([clusters.sum(axis=0), randoms.sum(axis=0)])
    response, variance = totals[..., RESPONSE], totals[..., VARIANCE]
    rows = (response[0] > 0) & (variance[0] > 0) & is_behind[:, np.newaxis]
    if not rows.any():
        raise InputError(
            f"{shear.files[0]}: no source lies behind a slice of clusters and within {edges[-1]:g} "
            "Mpc of one. Check the sources' positions and redshifts, and [bins] redshift."
        )
    own_noise, random_noise = (variance / np.where(response > 0, response, np.inf) ** 2)[:, rows]
    noise, tangential = own_noise + random_noise, signal(TANGENTIAL)
    number, annulus = np.nonzero(rows)
    radius = mean_radius(edges[:-1], edges[1:])

    def error(estimate: Estimate, least: FloatArray) -> FloatArray:
        """Few clusters give a noisy jackknife, which cannot truly lie below the shape noise."""
        return np.sqrt(np.maximum(np.diag(estimate.covariance(rows)), least))

    cross, about_randoms = signal(CROSS), about(randoms, TANGENTIAL)
    cross_error, randoms_error = error(cross, noise), error(about_randoms, random_noise)
    # The best weights for an isothermal profile, 1 / R.
    matched = 1 / (radius[annulus] * cross_error**2)
    parts = [signal(each) for each in np.eye(N_SUMS)[:RESPONSE]]
    filtered = Estimate(*(np.array(x)[..., rows] @ matched for x in zip(*parts, strict=True)))
    cautions = _check_convention(filtered, matched**2 @ noise, sums.shapes, shear.files[0])
    cautions += [
        f"The stack at z = {x.z_range[0]:g} to {x.z_range[1]:g} and richness from "
        f"{x.richness_range[0]:g} is left out: it has no sources near it that lie behind the slice."
        for x, used in zip(stacks, rows, strict=True)
        if not used.any()
    ]
    kept = np.flatnonzero(rows.any(axis=1)).tolist()
    boost, weighed = _pair_weights(catalogues, sums.pairs[..., RESPONSE], centres, workers)
    lenses = [weighed[k] for k in kept]
    points = [weighed[len(stacks) + k] or stacks[k].randoms for k in kept]
    n_clusters, n_randoms = (np.array(list(map(effective_number, x))) for x in (lenses, points))
    checks = records.ShearChecks(
        cross.value[rows], cross_error, about_randoms.value[rows], randoms_error
    )
    widths = [shear.for_each_bin(key, len(trends[0][0])) for key in ("m_error", "z_error")]
    row_trends = np.array([trends[k].ravel("F") for k in number])
    profiles = records.Profiles(
        np.searchsorted(kept, number),
        edges[annulus],
        edges[annulus + 1],
        tangential.value[rows],
        np.diag(noise),
        *lensing.assumed,
        comoving=False,
        stacks=tuple(_stack(stacks[k], planes[k], boost, k, radius, rows[k]) for k in kept),
        notes=sums.notes,
        checks=checks,
        sources=records.SourceBins(np.ravel(widths, "F"), row_trends, tangential.value[rows]),
        jackknife=tangential.covariance(rows),
        noise=records.Noise(noise, n_clusters, sky_area(lenses), n_randoms),
    )
    return profiles, cautions


def _sources_behind(
    clusters: Catalogue, geometry: Geometry, sums: Sums
) -> tuple[float, FloatArray]:
    """Return the redshift of the plane that stands for a stack's sources, and the stack's trends.

    The trends are d ln DeltaSigma / dm and d ln DeltaSigma / dz, indexed [m or z, bin].

    Notes
    -----
    For the assumed k = 1 / Sigma_crit and the true k', the estimator gives <k k'> / <k^2> times
    DeltaSigma. The reduced shear adds Sigma <k k'^2> / <k^2>, which defines the plane.
    """
    z = np.quantile(clusters["z"].astype(float), (np.arange(16) + 0.5) / 16)
    step = 0.005
    if geometry.bins:
        number = sums.responses
        k, square = geometry.of_bins(z), geometry.of_bins(z, power=2)
        change = geometry.of_bins(z, step) - geometry.of_bins(z, -step)
    else:
        number = np.add.reduceat(sums.responses, range(0, len(_Z), _COARSE_STEP))
        at = _Z[::_COARSE_STEP] + _Z_STEP * (_COARSE_STEP - 1) / 2
        k = geometry.inverse_critical(z, at) * (at > z[:, np.newaxis] + geometry.gap)
        square = k**2
        change = geometry.inverse_critical(z, at + step) - geometry.inverse_critical(z, at - step)
    # A nearer cluster has more sources in each annulus.
    pairs = k * number * ((1 + z) / geometry.distance(z))[:, np.newaxis] ** 2
    if not (total := np.sum(pairs * k)) > 0:
        return 0.0, np.zeros((2, len(number) if geometry.bins else 1))
    trends = np.array([pairs * k, pairs * change / (2 * step)]).sum(axis=1) / total
    mean_z = np.sum(pairs * k, axis=1) @ z / total
    plane = source_plane(mean_z, np.sum(pairs * square) / total, *geometry.assumed)
    return plane, trends if geometry.bins else trends.sum(axis=1, keepdims=True)


def _check_convention(
    parts: Estimate, shape_variance: float, shapes: Sequence[tuple[str, bool]], path: Path
) -> list[str]:
    """Refuse shapes that show lensing only once flipped or swapped. Caution if they show none.

    Notes
    -----
    The four `parts` are the filtered sums of e1 cos, e2 sin, e1 sin and e2 cos of 2 phi. The signal
    is minus the first two or, with e1 and e2 swapped, minus the last two. So one wrong sign or a
    swap leaves no signal, and two wrong signs reverse it. A signal of S standard deviations, which
    cannot truly be negative, lowers chi2 by S^2.
    """
    signals, crosses = {}, {}
    swapped = shears.E2_COS, shears.E1_SIN, shears.E2_SIN, shears.E1_COS
    for swap, first, second in product((False, True), (1, -1), (1, -1)):
        cos_1, sin_2, sin_1, cos_2 = swapped if swap else range(4)
        key = swap, first < 0, second < 0
        signals[key] = -first * parts.value[cos_1] - second * parts.value[sin_2]
        crosses[key] = first * parts.without[sin_1] - second * parts.without[cos_2]
    swap, *flips = best = max(signals, key=signals.__getitem__)
    # Only the right convention's cross component is free of the clusters' own scatter.
    error = max(shape_variance, (len(crosses[best]) - 1) * np.var(crosses[best])) ** 0.5
    most, given = signals[best] / error, signals[False, False, False] / error
    if most**2 - max(given, 0) ** 2 > _BETTER_CONVENTION:
        columns = shapes[::-1] if swap else shapes
        cures = [f"e{k} = {name}" for k, (name, _) in enumerate(columns, 1) if swap]
        for k, ((_, was), (_, now), flip) in enumerate(zip(columns, shapes, flips, strict=True), 1):
            cures += [f"flip_e{k} = {'F' if now else 'T'}"] * ((was != flip) != now)
        raise InputError(
            f"{path}: the shapes have another sign convention. The clusters' lensing signal is "
            f"{given:.0f} sigma as they are read, and {most:.0f} sigma in that one. Set [shear] "
            f"{' and '.join(cures)}."
        )
    if given > _SIGNIFICANT:
        return []
    return [
        "The stacks show no lensing signal at 3 sigma, nor a clear one in another sign convention. "
        "If one is expected, check that e1 and e2 refer to RA and Dec."
    ]


def _pair_weights(
    catalogues: Sequence[Catalogue], responses: FloatArray, centres: FloatArray, workers: Workers
) -> tuple[Estimate, list[Catalogue]]:
    """Return the boost factors, and each catalogue's lenses as its profile weights them.

    The `catalogues` are the stacks' clusters and then their randoms, and `responses` holds their
    weighted pairs, indexed [patch, catalogue, annulus]. A boost factor is the pairs per cluster,
    over those per random point.
    """
    weights, weighed = np.zeros(responses.shape[:2]), []
    for k, lenses in enumerate(catalogues):
        patch = nearest_centres(lenses.points, centres, workers)
        weights[:, k] = total = np.bincount(patch, lenses["weight"], len(centres))
        # The sources may cover only a part of the clusters' sky, and only that part averages down.
        pairs_each = responses[:, k].sum(axis=-1) / np.where(total > 0, total, np.inf)
        weight = lenses["weight"] * pairs_each[patch]
        weighed.append(replace(lenses, weight=weight).select(weight > 0))
    per_lens = _ratio(responses, weights[..., np.newaxis])
    with np.errstate(divide="ignore", invalid="ignore"):
        return Estimate(*(np.divide(*np.split(each, 2, axis=-2)) for each in per_lens)), weighed


def _stack(
    stack: Lensed, plane: float, boost: Estimate, number: int, radius: FloatArray, used: BoolArray
) -> records.Stack:
    own = Estimate(boost.value[number], boost.without[:, number])
    used = used & np.isfinite(own.without).all(axis=0)
    used[used] = np.ptp(own.without[:, used], axis=0) > 0
    factors = None
    if used.any():
        covariance = own.covariance(used)
        covariance += _SHRINKAGE * (np.diag(np.diag(covariance)) - covariance)
        factors = records.BoostFactors(radius[used], own.value[used], covariance)
    clusters = stack.clusters
    nodes = make_nodes(clusters["richness"], clusters["z"], stack.z_range, clusters.weight)
    return records.Stack(stack.z_range, stack.richness_range, nodes, plane, 1.0, factors)
