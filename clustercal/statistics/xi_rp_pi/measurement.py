"""Measure xi(R, pi) for every two samples, correct it for uneven depth, and blind it."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc
from tqdm import tqdm

from clustercal.arrays import FloatArray, IntArray
from clustercal.counting.cylinders import Located
from clustercal.counting.estimator import Layer, SeparationEstimate, build_layer, estimate_xi
from clustercal.counting.points import group_count, select_rows
from clustercal.counting.samples import MAX_JACKKNIFE_VALUES, MAX_SEPARATION_ROWS
from clustercal.counting.workers import Workers, available_workers
from clustercal.data import DataSet, Sample
from clustercal.data.dataset import with_notes
from clustercal.data.samples import FIDUCIAL_H0, fiducial_distance, fiducial_slope, slices_of
from clustercal.errors import InputError
from clustercal.judgements import (
    NATURAL_DEPTH_SCATTER,
    PI_EDGES_WITH_SPECTRA,
    XI_RANDOMS_PER_CLUSTER,
)
from clustercal.measure.blinding import (
    CLUSTERING_PRIORS,
    FEW_PAIRS,
    REFERENCE_RANGES,
    Blinder,
    FittedRows,
    PairRows,
    Reference,
    reference_model,
    rounded,
    shifted_pairs,
    with_matched_chi2,
)
from clustercal.measure.core import Catalogues, weigh_randoms
from clustercal.measure.inputs import Inputs, sample_labels, select_clusters
from clustercal.measure.pairing import Paired, PairedGalaxies, check_coverage, pair_up
from clustercal.measure.settings import Settings
from clustercal.parameters import (
    CENTRE_VELOCITY,
    DEPTH,
    PHOTOZ_PULL,
    PHOTOZ_SCALE,
    SMALL_SCALE_ERROR,
    TIDAL,
    galaxy_bias,
)
from clustercal.statistics.xi_rp_pi import DISTANT, LineOfSight, RedshiftErrors, SeparationRows
from clustercal.statistics.xi_rp_pi.covariance import as_fitted
from clustercal.statistics.xi_rp_pi.redshifts import (
    calibrate_errors,
    is_discordant,
    photoz_offset,
    randoms_in_slice,
    selection_keys,
    without_copied_spectra,
    without_offset,
)

# RR within groups of this many randoms a cluster adds 0.5% to the variance, and costs as DR does.
_GROUP_PER_CLUSTER = 5
# Galaxies are so many that shot noise is a small part of their errors.
_GROUP_PER_GALAXY = 2
_ENOUGH_SPECTRA = 0.3  # With this share, a tenth of the pairs have two spectra.
_PHOTOZ_EDGES = (15,)  # Mpc/h. Pairs of photo-zs need one further edge, to show the errors' size.
# For blinding, loose priors as (centre, width).
_REFERENCE_PRIORS = CLUSTERING_PRIORS | {
    DEPTH: (180.0, 60.0),
    TIDAL: (0.0, 0.5),
    CENTRE_VELOCITY: (300.0, 200.0),
    SMALL_SCALE_ERROR: (0.0, 0.2),
    PHOTOZ_PULL: (0.15, 0.2),
    PHOTOZ_SCALE: (1.0, 0.15),
}
_GALAXY_BIAS_PRIOR = (1.8, 1.0)
_PROGRESS = "Counting along the line of sight: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"

_UNEVEN_P_VALUE = 1e-4  # The p-value below which the samples' m differ.
_FEWEST_DISTANT_PAIRS = 20  # Distant pairs, for a Gaussian estimate of m.
# A common m beyond this is more than a fit's own mask term allows for.
_LARGE_M = 0.25
# Depth changes slowly with redshift, and in more bands than this sample variance exceeds the floor.
_MOST_BANDS = 3


def check_size(catalogues: Catalogues) -> list[str]:
    """Refuse too many rows before any counting starts, or say that they will be left out."""
    return within_limits(catalogues.settings, len(catalogues.centres), catalogues.galaxies)[1]


def measure(data: DataSet, catalogues: Catalogues) -> DataSet:
    """Add xi(R, pi), with its jackknife."""
    centres, galaxies = catalogues.centres, catalogues.galaxies
    settings, _ = within_limits(catalogues.settings, len(centres), galaxies)
    measured = measure_line_of_sight(
        catalogues.inputs, settings, centres, catalogues.paired, catalogues.comm, galaxies
    )
    measured, notes = without_uneven_depth(measured, data.samples)
    return with_notes(replace(data, line_of_sight=measured), notes)


def measure_separations(
    inputs: Inputs,
    settings: Settings,
    centres: FloatArray,
    *,
    paired: Paired | None = None,
    comm: Any = None,
    galaxies: PairedGalaxies | None = None,
) -> tuple[SeparationRows, FloatArray]:
    """Measure xi(R, pi), with each cluster at its best redshift.

    Parameters
    ----------
    centres
        Of the jackknife patches, as unit vectors.
    paired
        The samples of w(theta) with their weighted randoms, to save making them again.
    comm
        An mpi4py communicator. Every rank gives the same arguments and gets the same result.
    galaxies
        Further tracers, numbered on after the samples. Their patches replace `centres`.

    Returns
    -------
    rows
        In order of first sample, second sample (never the lower), R and pi. Those with too few
        random pairs are left out, and all of them if ``[line_of_sight] edges = none``.
    realisations
        `rows.xi` with each patch left out, with shape (n_patches, n_rows).
    """
    centres = galaxies.centres if galaxies else centres
    blocks = plan_separations(settings, len(centres), galaxies)
    if not blocks:
        return _joined([], len(centres))
    if paired is None:
        paired = check_coverage(pair_up(inputs, settings), settings, drawn=inputs.randoms is None)
        paired, _ = weigh_randoms(paired, inputs, settings, centres)
    paired, seed = at_best_redshifts(paired, inputs, settings), settings.randoms.seed
    workers = available_workers(comm)
    slices = _slices(paired, 0, seed, XI_RANDOMS_PER_CLUSTER, _GROUP_PER_CLUSTER)
    if galaxies:
        multiple = settings.galaxies.multiple
        slices += _slices(galaxies.paired, len(paired.serving), seed, multiple, _GROUP_PER_GALAXY)

    r_edges = np.array(settings.line_of_sight.r_edges) / FIDUCIAL_H0
    layers: dict[int, Layer] = {}
    parts, waiting = [], list(blocks)
    with tqdm(
        total=sum(slices[i].size + slices[j].size for i, j in blocks), bar_format=_PROGRESS,
        delay=2, mininterval=1, disable=workers.rank > 0,
    ) as bar:  # fmt: skip
        for (i, j), pi_edges in blocks.items():
            # Only the slices within reach of one another are in memory together.
            layers = {k: kept for k, kept in layers.items() if any(k in x for x in waiting)}
            layers |= {k: slices[k].build(centres, workers) for k in {i, j} - layers.keys()}
            waiting.remove((i, j))

            def advance(fraction: float, step: int = slices[i].size + slices[j].size) -> None:
                bar.update(min(fraction * step, bar.total - bar.n))

            estimate = estimate_xi(
                layers[i], layers[j], r_edges, pi_edges, workers, settings.jackknife.method, advance
            )
            parts.append(_rows(estimate, slices[i].tracers, slices[j].tracers, r_edges, pi_edges))
    return _joined(parts, len(centres))


class _Slice(NamedTuple):
    """The clusters or the galaxies of a slice: their numbers as tracers, and how many they are."""

    tracers: range
    size: int
    build: Callable[[FloatArray, Workers], Layer]


def _slices(paired: Paired, first: int, seed: int, multiple: int, per_group: int) -> list[_Slice]:
    """Prepare to count each slice with at most `multiple` randoms a point."""
    bins, clusters = paired.bins, paired.clusters
    keys = selection_keys(paired.randoms, seed)
    sizes = np.bincount(bins.places[paired.sample, 0], minlength=bins.shape[0]).tolist()
    used = np.minimum(paired.counts()[1], multiple * paired.counts()[0])
    n_groups = group_count(int(used.sum()) // len(sizes), len(clusters) // len(sizes), per_group)

    def layer(index: int, centres: FloatArray, workers: Workers) -> Layer:
        members = [paired.sample == sample for sample in bins.in_slice(index)]
        data = [
            Located(select_rows(clusters.points, rows), fiducial_distance(clusters["z"][rows]))
            for rows in members
        ]
        randoms = randoms_in_slice(paired, index, keys, centres, multiple)
        if first:  # Galaxies' randoms fill the memory, and need no more precision than this.
            randoms = [
                Located(
                    replace(x.points, weight=x.points.weight.astype("f4")), x.distance.astype("f4")
                )
                for x in randoms
            ]
        return build_layer(data, randoms, n_groups, centres, workers)

    return [
        _Slice(range(first + own.start, first + own.stop), sizes[i], partial(layer, i))
        for i, own in enumerate(map(bins.in_slice, range(len(sizes))))
    ]


def measure_line_of_sight(
    inputs: Inputs,
    settings: Settings,
    centres: FloatArray,
    paired: Paired,
    comm: Any = None,
    galaxies: PairedGalaxies | None = None,
) -> LineOfSight | None:
    """Calibrate the photo-z errors, take out their offset, and measure xi(R, pi)."""
    offset = photoz_offset(paired.clusters)
    guessed = bool(settings.clusters.sigma_z)
    redshifts = calibrate_errors(paired.clusters, paired.sample.astype(int), offset, guessed)
    clusters = without_offset(without_copied_spectra(inputs.clusters), offset)
    if redshifts.discordant:
        clusters = clusters.select(~is_discordant(clusters))
    inputs = replace(inputs, clusters=clusters)
    n_patches = len(galaxies.centres if galaxies else centres)
    settings = _with_inner_edges(settings, redshifts, n_patches, galaxies)
    rows, realisations = measure_separations(
        inputs, settings, centres, paired=paired, comm=comm, galaxies=galaxies
    )
    n, edges = len(paired.serving), settings.line_of_sight.pi_edges
    crossed = rows.pi_min[(rows.first < n) & (rows.second >= n)]
    if galaxies and edges and not np.isclose(crossed * FIDUCIAL_H0, edges[0]).any():
        raise InputError(
            f"{galaxies.paired.clusters.source}: too few galaxies lie near any cluster, on the sky "
            "and in redshift. Use galaxies that overlap the clusters, or remove [galaxies]."
        )
    if not len(rows.xi):
        return None
    error = np.sqrt((len(realisations) - 1) * realisations.var(axis=0))
    return LineOfSight(rows, redshifts, error, realisations=realisations)


def _with_inner_edges(
    settings: Settings, redshifts: RedshiftErrors, n_patches: int, galaxies: PairedGalaxies | None
) -> Settings:
    """Divide the first bin of pi as finely as the redshifts allow, if there is room."""
    asked = settings.line_of_sight
    if asked.edges != "auto" or settings.clusters.selection != "optical":
        return settings
    sharp = redshifts.spec_fraction.mean() > _ENOUGH_SPECTRA
    edges = tuple(sorted(asked.pi_edges + (PI_EDGES_WITH_SPECTRA if sharp else _PHOTOZ_EDGES)))
    finer = replace(settings, line_of_sight=replace(asked, edges=edges))
    try:
        plan_separations(finer, n_patches, galaxies)
    except InputError:
        return settings
    return finer


def within_limits(
    settings: Settings, n_patches: int, galaxies: PairedGalaxies | None = None
) -> tuple[Settings, list[str]]:
    """Refuse too many rows if the config chose their bins, and otherwise leave them out."""
    try:
        plan_separations(settings, len(galaxies.centres) if galaxies else n_patches, galaxies)
    except InputError as error:
        asked = settings.line_of_sight
        if galaxies or asked != type(asked)():
            raise
        note = f"xi(R, pi) is not measured, so fits cannot measure the selection boost. {error}"
        return replace(settings, line_of_sight=replace(asked, edges="none")), [note]
    return settings, []


def plan_separations(
    settings: Settings, n_patches: int, galaxies: PairedGalaxies | None = None
) -> dict[tuple[int, int], FloatArray]:
    """Return the edges in pi (Mpc) that each two slices reach, and refuse too many rows.

    The galaxies' slices are numbered on after the clusters'. Near slices come first.
    """
    bins, asked = settings.bins, settings.line_of_sight
    edges = np.array(asked.pi_edges) / FIDUCIAL_H0
    bounds = fiducial_distance(np.array(bins.redshift))
    place = [
        *range(bins.shape[0]),
        *(x.slice_index for x in (galaxies.samples if galaxies else ())),
    ]
    sizes = [len(bins.in_slice(i)) if i < bins.shape[0] else 1 for i in range(len(place))]
    both = combinations_with_replacement(range(len(place)), 2)
    blocks, n_rows = {}, 0
    for i, j in sorted(both, key=lambda pair: min(place[k] for k in pair)):
        near, far = sorted((place[i], place[j]))
        least, most = bounds[far] - bounds[near + 1], bounds[far + 1] - bounds[near]
        if len(reached := np.flatnonzero((edges[1:] > least) & (edges[:-1] < most))):
            blocks[i, j] = edges[reached[0] : reached[-1] + 2]
            n_pairs = sizes[i] * (sizes[i] + 1) // 2 if i == j else sizes[i] * sizes[j]
            n_rows += n_pairs * len(reached) * (len(asked.r_edges) - 1)
    if n_rows > (limit := min(MAX_SEPARATION_ROWS, MAX_JACKKNIFE_VALUES // n_patches)):
        raise InputError(
            f"These samples have {n_rows:,} rows along the line of sight; with {n_patches:,} "
            f"patches the limit is {limit:,}. Use fewer [bins], or fewer [line_of_sight] edges or "
            "r_edges; edges = none leaves these rows out."
        )
    return blocks


def at_best_redshifts(paired: Paired, inputs: Inputs, settings: Settings) -> Paired:
    """Select the clusters again, with a spectroscopic redshift as `z` wherever there is one."""
    clusters = inputs.clusters
    if clusters.z_spec is None:
        return paired
    z = np.where(np.isfinite(clusters.z_spec), clusters.z_spec, clusters["z"])
    # The bins of w(theta) already have the edges of any quantiles.
    same_bins = replace(settings, bins=paired.bins)
    clusters, _ = select_clusters(replace(clusters, z=z), inputs.footprint, same_bins)
    best = replace(paired, clusters=clusters, sample=sample_labels(clusters, paired.bins)[0])
    return best if inputs.randoms is None else check_coverage(best, settings, drawn=False)


def _rows(
    estimate: SeparationEstimate,
    ours: range,
    theirs: range,
    r_edges: FloatArray,
    pi_edges: FloatArray,
) -> tuple[SeparationRows, FloatArray]:
    a, b, r, pi = np.meshgrid(*map(np.arange, estimate.xi.shape), indexing="ij")
    first, second = a + ours.start, b + theirs.start
    kept = estimate.defined & (first <= second)
    rows = SeparationRows(
        first=first[kept],
        second=second[kept],
        r_min=r_edges[r[kept]],
        r_max=r_edges[r[kept] + 1],
        pi_min=pi_edges[pi[kept]],
        pi_max=pi_edges[pi[kept] + 1],
        xi=estimate.xi[kept],
        pairs=estimate.pairs[kept],
        random_share=estimate.random_share[kept],
        shot_variance=estimate.shot_variance[kept],
    )
    return rows, estimate.realisations[:, kept]


def _joined(
    parts: list[tuple[SeparationRows, FloatArray]], n_patches: int
) -> tuple[SeparationRows, FloatArray]:
    """Join the rows of some pairs of slices, in order of their samples."""
    columns = {
        f.name: np.concatenate([np.zeros(0, int), *(getattr(rows, f.name) for rows, _ in parts)])
        for f in fields(SeparationRows)
    }
    order = np.lexsort((columns["second"], columns["first"]))
    realisations = np.hstack([np.zeros((n_patches, 0)), *(values for _, values in parts)])
    return SeparationRows(**{k: v[order] for k, v in columns.items()}), realisations[:, order]


def _pools(samples: Sequence[Sample]) -> IntArray:
    """Return a label that the samples of one richness bin and one band of redshift share.

    Bands are runs of slices with about equal counts, deep enough to hold distant pairs. So neither
    the test nor the correction depends on how finely the user slices.
    """
    slices = slices_of(samples)
    counts = np.bincount(slices, [each.count for each in samples])
    depth = np.ptp(fiducial_distance(np.array([each.z_range for each in samples])))
    n_bands = np.clip(depth // DISTANT, 1, _MOST_BANDS)
    band = (n_bands * (np.cumsum(counts) - counts / 2) / counts.sum()).astype(int)
    kinds = [(each.split_index or 0, each.richness_index) for each in samples]
    in_slice = np.unique(kinds, axis=0, return_inverse=True)[1].ravel()
    return band[slices] * len(samples) + in_slice


def _uneven(found: FloatArray, pairs: FloatArray) -> tuple[FloatArray, float] | None:
    """Return the m that are `found` from so many `pairs`, less their noise, and their scatter.

    Notes
    -----
    The scatter is that of DerSimonian & Laird (1986), and noisy values are drawn towards the mean
    by it. Where one small m would serve all samples, there is nothing to return.
    """
    if not (tested := pairs > _FEWEST_DISTANT_PAIRS).any():
        return None
    noise = max(1 + np.average(found, weights=pairs), 1) / pairs + NATURAL_DEPTH_SCATTER**2
    weight = tested / noise
    mean, total = np.average(found, weights=weight), weight.sum()
    chi2, dof = weight @ (found - mean) ** 2, tested.sum() - 1
    if not (mean > max(_LARGE_M, 4 / total**0.5) or (dof and chdtrc(dof, chi2) < _UNEVEN_P_VALUE)):
        return None
    excess = (chi2 - dof) / (total - weight @ weight / total) if dof else 0.0
    variance = max(excess, 1 / total, NATURAL_DEPTH_SCATTER**2)
    return mean + (found - mean) * variance / (variance + noise), float(np.sqrt(variance))


def without_uneven_depth(
    measured: LineOfSight | None, samples: Sequence[Sample]
) -> tuple[LineOfSight | None, list[str]]:
    """Divide each two samples' 1 + xi by 1 + m, if m is large or plainly differs; give a note.

    Notes
    -----
    Where a survey is deeper than its randoms know, it has more faint clusters at every redshift.
    That turns 1 + xi into (1 + m) (1 + xi) at all pi alike, with another m for each two samples.
    Distant pairs show m alone. Fits marginalise over what is left, so they do not rest on these
    estimates. Rows with galaxies are left alone.
    """
    if measured is None:
        return None, []
    rows, own = measured.rows, measured.galaxy_ends == 0
    blur = np.array([each.mean_sigma_z * fiducial_slope(np.array(each.mean_z)) for each in samples])
    ends = own * np.array([rows.first, rows.second])
    reach = np.clip(3 * np.hypot(*blur[ends]), DISTANT / 2, DISTANT)
    weight = own * (rows.pi_min > reach) / rows.shot_variance
    pair = np.unique(np.sort(_pools(samples)[ends].T), axis=0, return_inverse=True)[1]
    pairs = np.bincount(pair, weight).astype(np.float64) + 1e-10
    if (uneven := _uneven(np.bincount(pair, weight * rows.xi) / pairs, pairs)) is None:
        return measured, []
    m, scatter = uneven
    factor = 1 + own * np.maximum(m, -0.5)[pair]
    rows = replace(rows, xi=(1 + rows.xi) / factor - 1, shot_variance=rows.shot_variance / factor)
    realisations = measured.realisations
    corrected = replace(
        measured,
        rows=rows,
        jackknife_error=measured.jackknife_error / factor,
        realisations=None if realisations is None else (1 + realisations) / factor - 1,
        uneven_depth=round(scatter, 2),
    )
    note = (
        f"Distant clusters correlate by {m.min():.2f} to {m.max():.2f}, by sample: the survey's "
        "depth varies, and the randoms do not follow it. xi(R, pi) is corrected for that, at a "
        "cost in precision; w(theta) and counts in cells are not. Randoms that do would be better."
    )
    return corrected, [note]


def _reference(data: DataSet) -> Reference:
    biases = {galaxy_bias(each.name): _GALAXY_BIAS_PRIOR for each in data.galaxies}
    model = reference_model(data, ranges=REFERENCE_RANGES)
    return Reference(partial(model.predict, statistic="line_of_sight"), _REFERENCE_PRIORS | biases)


def _pair_rows(measured: LineOfSight) -> PairRows:
    rows, error = measured.rows, measured.jackknife_error
    annulus = np.unique(np.c_[measured.galaxy_ends, rows.r_min], axis=0, return_inverse=True)[1]
    return PairRows(rows.first, rows.second, annulus, rows.xi, rounded(rows.random_share, 2), error)


def blind(hidden: DataSet, blinder: Blinder) -> DataSet:
    """Shift the rows, and give them the shot noise and jackknife of the blind counts."""
    true = blinder.true
    if (measured := true.line_of_sight) is None:
        return hidden
    rows, kind, pairs = measured.rows, measured.galaxy_ends, _pair_rows(measured)
    xi, scale = shifted_pairs(pairs, _reference(true), hidden, blinder)
    # The randoms add a little to the shot noise.
    total = np.bincount(kind, rows.shot_variance * pairs.expected(true))[kind]
    added = rounded(total / np.bincount(kind)[kind], 3)
    shot_variance = added / pairs.expected(hidden)
    moved = replace(
        rows,
        xi=xi,
        pairs=pairs.weighted(hidden, xi),
        random_share=pairs.share,
        shot_variance=shot_variance,
    )
    # A sparse row's jackknife error tells how many pairs it holds.
    error = measured.jackknife_error * scale
    error = np.where(pairs.expected(true) < 4 * FEW_PAIRS, np.sqrt(shot_variance), error)
    own, redshifts = measured.realisations, measured.redshifts
    realisations = None if own is None else xi + scale * (own - rows.xi)
    if hidden.survey.area is not None:
        # The counts are blind, and any count of the spectra, or an exact share, would give them.
        redshifts = replace(
            redshifts,
            spec_fraction=redshifts.spec_fraction.round(2),
            spectra=min(redshifts.spectra, 1),
            scale_error=float(rounded(redshifts.scale_error, 1 if redshifts.spectra else 2)),
        )
    shifted = LineOfSight(moved, redshifts, error, None, realisations, measured.uneven_depth)
    return replace(hidden, line_of_sight=shifted)


def match_chi2(hidden: DataSet, true: DataSet) -> DataSet:
    """Scale the blind residuals."""

    def fitted_rows(data: DataSet) -> FittedRows:
        merged, covariance, mask = as_fitted(data)
        xi = data.require("line_of_sight").rows.xi
        return FittedRows(_reference(data), xi, merged, covariance + mask)

    if (measured := hidden.line_of_sight) is None:
        return hidden
    xi = with_matched_chi2(fitted_rows(hidden), fitted_rows(true))
    rows = replace(measured.rows, xi=xi, pairs=_pair_rows(measured).weighted(hidden, xi))
    return replace(hidden, line_of_sight=replace(measured, rows=rows))


def summary(data: DataSet) -> list[str]:
    """Describe the rows, and what the spectra say of the photo-z errors."""
    if (measured := data.line_of_sight) is None:
        return []
    errors = measured.redshifts
    counts = None if data.blind else [each.count for each in data.samples]
    share = np.average(errors.spec_fraction, weights=counts)
    lines = [f"{len(measured.rows.xi)} values of xi(R, pi); {share:.0%} of clusters have spectra"]
    if errors.spectra:
        number = "the" if data.blind else f"{errors.spectra:,}"
        lines.append(
            f"Photo-z errors, from {number} spectra: {errors.scale:.2f} times those "
            f"stated, with {errors.tail_fraction:.0%} in a tail; mean offset {errors.offset:+.4f}"
        )
    if errors.copied:
        lines.append(f"For {errors.copied:.0%} of clusters z_spec repeats z, so it is no spectrum")
    if errors.discordant:
        lost = f"{errors.discordant:.1%}"
        lines.append(f"xi(R, pi) leaves out the {lost} of clusters whose two redshifts disagree")
    return lines
