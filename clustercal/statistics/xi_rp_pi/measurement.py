"""Measure xi(R, pi) for every two samples, correct it for uneven depth, and blind it."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc
from tqdm import tqdm

from clustercal import judgements, parameters
from clustercal.arrays import FloatArray, IntArray, row_labels
from clustercal.counting.cylinders import Located
from clustercal.counting.estimator import Layer, SeparationEstimate, build_layer, estimate_xi
from clustercal.counting.points import group_count, select_rows
from clustercal.counting.samples import MAX_JACKKNIFE_VALUES, MAX_SEPARATION_ROWS
from clustercal.counting.workers import Workers, available_workers
from clustercal.data import DataSet, Sample
from clustercal.data.dataset import with_notes
from clustercal.data.samples import FIDUCIAL_H0, fiducial_distance, fiducial_slope, slices_of
from clustercal.errors import InputError
from clustercal.measure import blinding
from clustercal.measure.core import Catalogues
from clustercal.measure.inputs import Inputs, sample_labels, select_clusters
from clustercal.measure.pairing import Paired, PairedGalaxies, check_coverage
from clustercal.measure.settings import Settings
from clustercal.statistics.xi_rp_pi import (
    DISTANT,
    LineOfSight,
    RedshiftErrors,
    SeparationRows,
    fitted_separations,
    redshifts,
)

# RR within groups of this many randoms a cluster adds 0.5% to the variance, and costs as DR does.
_GROUP_PER_CLUSTER = 5
# Galaxies are so many that shot noise is a small part of their errors.
_GROUP_PER_GALAXY = 2
_ENOUGH_SPECTRA = 0.3  # With this share, a tenth of the pairs have two spectra.
_PHOTOZ_EDGES = (15,)  # Mpc/h. Pairs of photo-zs need one further edge, to show the errors' size.
# For blinding, loose priors as (centre, width).
_REFERENCE_PRIORS = blinding.CLUSTERING_PRIORS | {
    parameters.DEPTH: (180.0, 60.0),
    parameters.TIDAL: (0.0, 0.5),
    parameters.CENTRE_VELOCITY: (300.0, 200.0),
    parameters.SMALL_SCALE_ERROR: (0.0, 0.2),
    parameters.PHOTOZ_PULL: (0.15, 0.2),
    parameters.PHOTOZ_SCALE: (1.0, 0.15),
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
    """Refuse too many rows if the config chose their bins, or else say that they are left out."""
    asked, galaxies = catalogues.settings.line_of_sight, catalogues.galaxies
    try:
        plan_separations(catalogues.settings, len(catalogues.centres), galaxies)
    except InputError as error:
        if galaxies or asked != type(asked)():
            raise
        return [f"xi(R, pi) is not measured, so fits cannot measure the selection boost. {error}"]
    return []


def measure(data: DataSet, catalogues: Catalogues) -> DataSet:
    """Calibrate the photo-z errors, take out their offset, and add xi(R, pi) with its jackknife."""
    settings, paired, galaxies = catalogues.settings, catalogues.paired, catalogues.galaxies
    if check_size(catalogues) or not settings.line_of_sight.pi_edges:
        return data
    offset, guessed = redshifts.photoz_offset(paired.clusters), bool(settings.clusters.sigma_z)
    errors = redshifts.calibrate_errors(paired.clusters, paired.sample.astype(int), offset, guessed)
    clusters = redshifts.without_offset(
        redshifts.without_copied_spectra(catalogues.inputs.clusters), offset
    )
    if errors.discordant:
        clusters = clusters.select(~redshifts.is_discordant(clusters))
    inputs = replace(catalogues.inputs, clusters=clusters)
    settings = _with_inner_edges(catalogues, errors)
    rows, realisations = measure_separations(replace(catalogues, inputs=inputs, settings=settings))
    crossed = FIDUCIAL_H0 * rows.pi_min[data.galaxy_ends(rows) == 1]
    if galaxies and not np.isclose(crossed, settings.line_of_sight.pi_edges[0]).any():
        raise InputError(
            f"{galaxies.paired.clusters.source}: too few galaxies lie near any cluster, on the sky "
            "and in redshift. Use galaxies that overlap the clusters, or remove [galaxies]."
        )
    if not len(rows.xi):
        return data
    error = np.sqrt((len(realisations) - 1) * realisations.var(axis=0))
    measured = LineOfSight(rows, errors, error, realisations=realisations)
    measured, notes = without_uneven_depth(measured, data.samples)
    return with_notes(replace(data, line_of_sight=measured), notes)


def _with_inner_edges(catalogues: Catalogues, errors: RedshiftErrors) -> Settings:
    """Divide the first bin of pi as finely as the redshifts allow, if there is room."""
    settings, asked = catalogues.settings, catalogues.settings.line_of_sight
    if asked.edges != "auto" or settings.clusters.selection != "optical":
        return settings
    sharp = errors.spec_fraction.mean() > _ENOUGH_SPECTRA
    inner = judgements.PI_EDGES_WITH_SPECTRA if sharp else _PHOTOZ_EDGES
    edges = tuple(sorted(asked.pi_edges + inner))
    finer = replace(settings, line_of_sight=replace(asked, edges=edges))
    try:
        plan_separations(finer, len(catalogues.centres), catalogues.galaxies)
    except InputError:
        return settings
    return finer


def measure_separations(catalogues: Catalogues) -> tuple[SeparationRows, FloatArray]:
    """Measure xi(R, pi), with each cluster at its best redshift.

    Any galaxies are further tracers, numbered on after the samples, and bring their own patches.

    Returns
    -------
    rows
        In order of first sample, second sample (never the lower), R and pi. Those with too few
        random pairs are left out, and all of them if ``[line_of_sight] edges = none``.
    realisations
        `rows.xi` with each patch left out, with shape (n_patches, n_rows).
    """
    settings, galaxies = catalogues.settings, catalogues.galaxies
    centres = galaxies.centres if galaxies else catalogues.centres
    blocks = plan_separations(settings, len(centres), galaxies)
    paired = at_best_redshifts(catalogues.paired, catalogues.inputs, settings)
    workers, seed = available_workers(catalogues.comm), settings.randoms.seed
    slices = _slices(paired, 0, seed, judgements.XI_RANDOMS_PER_CLUSTER, _GROUP_PER_CLUSTER)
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
            parts.append(_rows(estimate, slices[i].first, slices[j].first, r_edges, pi_edges))
    return _joined(parts, len(centres))


class _Slice(NamedTuple):
    """The clusters or the galaxies of a slice: the number of its `first` tracer, and its points."""

    first: int
    size: int
    build: Callable[[FloatArray, Workers], Layer]


def _in_single_precision(randoms: Located) -> Located:
    points = replace(randoms.points, weight=randoms.points.weight.astype("f4"))
    return Located(points, randoms.distance.astype("f4"))


def _slices(paired: Paired, first: int, seed: int, multiple: int, per_group: int) -> list[_Slice]:
    """Prepare to count each slice with at most `multiple` randoms a point."""
    bins, clusters = paired.bins, paired.clusters
    keys = redshifts.selection_keys(paired.randoms, seed)
    sizes = np.bincount(bins.places[paired.sample, 0], minlength=bins.shape[0]).tolist()
    used = np.minimum(paired.counts()[1], multiple * paired.counts()[0])
    n_groups = group_count(int(used.sum()) // len(sizes), len(clusters) // len(sizes), per_group)

    def layer(index: int, centres: FloatArray, workers: Workers) -> Layer:
        members = [paired.sample == sample for sample in bins.in_slice(index)]
        data = [
            Located(select_rows(clusters.points, rows), fiducial_distance(clusters["z"][rows]))
            for rows in members
        ]
        randoms = redshifts.randoms_in_slice(paired, index, keys, centres, multiple)
        if first:  # Galaxies' randoms fill the memory, and need no more precision than this.
            randoms = list(map(_in_single_precision, randoms))
        return build_layer(data, randoms, n_groups, centres, workers)

    return [_Slice(first + bins.in_slice(i)[0], x, partial(layer, i)) for i, x in enumerate(sizes)]


def plan_separations(
    settings: Settings, n_patches: int, galaxies: PairedGalaxies | None = None
) -> dict[tuple[int, int], FloatArray]:
    """Return the edges in pi (Mpc) that each two slices reach, and refuse too many rows.

    The galaxies' slices are numbered on after the clusters', and their patches replace the
    `n_patches` of those. Near slices come first.
    """
    bins, asked = settings.bins, settings.line_of_sight
    edges = np.array(asked.pi_edges) / FIDUCIAL_H0
    bounds = fiducial_distance(np.array(bins.redshift))
    place = list(range(bins.shape[0]))
    sizes = [len(bins.in_slice(each)) for each in place]
    if galaxies:
        place += [each.slice_index for each in galaxies.samples]
        sizes, n_patches = sizes + [1] * len(galaxies.samples), len(galaxies.centres)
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
    found: SeparationEstimate, ours: int, theirs: int, r_edges: FloatArray, pi_edges: FloatArray
) -> tuple[SeparationRows, FloatArray]:
    """Return the rows of two slices and their realisations, given the first tracer of each."""
    a, b, r, pi = np.meshgrid(*map(np.arange, found.xi.shape), indexing="ij")
    first, second = a + ours, b + theirs
    kept = found.defined & (first <= second)
    rows = SeparationRows(
        first=first[kept],
        second=second[kept],
        r_min=r_edges[r[kept]],
        r_max=r_edges[r[kept] + 1],
        pi_min=pi_edges[pi[kept]],
        pi_max=pi_edges[pi[kept] + 1],
        xi=found.xi[kept],
        pairs=found.pairs[kept],
        random_share=found.random_share[kept],
        shot_variance=found.shot_variance[kept],
    )
    return rows, found.realisations[:, kept]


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
    noise = (
        max(1 + np.average(found, weights=pairs), 1) / pairs + judgements.NATURAL_DEPTH_SCATTER**2
    )
    weight = tested / noise
    mean, total = np.average(found, weights=weight), weight.sum()
    chi2, dof = weight @ (found - mean) ** 2, tested.sum() - 1
    if not (mean > max(_LARGE_M, 4 / total**0.5) or (dof and chdtrc(dof, chi2) < _UNEVEN_P_VALUE)):
        return None
    excess = (chi2 - dof) / (total - weight @ weight / total) if dof else 0.0
    variance = max(excess, 1 / total, judgements.NATURAL_DEPTH_SCATTER**2)
    return mean + (found - mean) * variance / (variance + noise), float(np.sqrt(variance))


def without_uneven_depth(
    measured: LineOfSight, samples: Sequence[Sample]
) -> tuple[LineOfSight, list[str]]:
    """Divide each two samples' 1 + xi by 1 + m, if m is large or plainly differs; give a note.

    Notes
    -----
    Where a survey is deeper than its randoms know, it has more faint clusters at every redshift.
    That turns 1 + xi into (1 + m) (1 + xi) at all pi alike, with another m for each two samples.
    Distant pairs show m alone. Fits marginalise over what is left, so they do not rest on these
    estimates. Rows with galaxies are left alone.
    """
    rows, own = measured.rows, measured.galaxy_ends == 0
    blur = np.array([each.mean_sigma_z * fiducial_slope(np.array(each.mean_z)) for each in samples])
    ends = own * np.array([rows.first, rows.second])
    reach = np.clip(3 * np.hypot(*blur[ends]), DISTANT / 2, DISTANT)
    weight = own * (rows.pi_min > reach) / rows.shot_variance
    pair = row_labels(np.sort(_pools(samples)[ends].T))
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


def _reference(data: DataSet) -> blinding.Reference:
    biases = {parameters.galaxy_bias(each.name): _GALAXY_BIAS_PRIOR for each in data.galaxies}
    model = blinding.reference_model(data, ranges=blinding.REFERENCE_RANGES)
    return blinding.Reference(
        partial(model.predict, statistic="line_of_sight"), _REFERENCE_PRIORS | biases
    )


def _pair_rows(measured: LineOfSight) -> blinding.PairRows:
    rows, error = measured.rows, measured.jackknife_error
    annulus = row_labels(measured.galaxy_ends, rows.r_min)
    return blinding.PairRows(
        rows.first, rows.second, annulus, rows.xi, blinding.rounded(rows.random_share, 2), error
    )


def blind(hidden: DataSet, blinder: blinding.Blinder) -> DataSet:
    """Shift the rows, and give them the shot noise and jackknife of the blind counts."""
    true = blinder.true
    if (measured := true.line_of_sight) is None:
        return hidden
    rows, kind, pairs = measured.rows, measured.galaxy_ends, _pair_rows(measured)
    xi, scale = blinding.shifted_pairs(pairs, _reference(true), hidden, blinder)
    # The randoms add a little to the shot noise.
    total = np.bincount(kind, rows.shot_variance * pairs.expected(true))[kind]
    added = blinding.rounded(total / np.bincount(kind)[kind], 3)
    shot_variance = added / pairs.expected(hidden)
    moved = replace(rows, xi=xi, pairs=pairs.weighted(hidden, xi), random_share=pairs.share)
    moved = replace(moved, shot_variance=shot_variance)
    # A sparse row's jackknife error tells how many pairs it holds.
    error = measured.jackknife_error * scale
    error = np.where(pairs.expected(true) < 4 * blinding.FEW_PAIRS, np.sqrt(shot_variance), error)
    own, errors = measured.realisations, measured.redshifts
    realisations = None if own is None else xi + scale * (own - rows.xi)
    if hidden.survey.area is not None:
        # The counts are blind, and any count of the spectra, or an exact share, would give them.
        errors = replace(
            errors,
            spec_fraction=errors.spec_fraction.round(2),
            spectra=min(errors.spectra, 1),
            scale_error=float(blinding.rounded(errors.scale_error, 1 if errors.spectra else 2)),
        )
    shifted = LineOfSight(moved, errors, error, None, realisations, measured.uneven_depth)
    return replace(hidden, line_of_sight=shifted)


def match_chi2(hidden: DataSet, true: DataSet) -> DataSet:
    """Scale the blind residuals."""

    def fitted_rows(data: DataSet) -> blinding.FittedRows:
        xi, fitted = data.require("line_of_sight").rows.xi, fitted_separations(data)
        return blinding.FittedRows(_reference(data), xi, fitted.merge, fitted.covariance)

    if (measured := hidden.line_of_sight) is None:
        return hidden
    xi = blinding.with_matched_chi2(fitted_rows(hidden), fitted_rows(true))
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
