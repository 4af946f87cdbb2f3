"""Measure every auto- and cross-correlation of the samples in bins of R and pi."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from clustercal.arrays import FloatArray
from clustercal.counting.cylinders import Located
from clustercal.counting.points import group_count, select_rows
from clustercal.counting.samples import MAX_JACKKNIFE_VALUES, MAX_SEPARATION_ROWS
from clustercal.counting.separations import Layer, SeparationEstimate, build_layer, estimate_xi
from clustercal.counting.workers import Workers, available_workers
from clustercal.data.samples import FIDUCIAL_H0, fiducial_distance
from clustercal.errors import InputError
from clustercal.measure.coverage import check_coverage
from clustercal.measure.diagnostics import weigh_randoms
from clustercal.measure.galaxies import PairedGalaxies
from clustercal.measure.inputs import Inputs
from clustercal.measure.pairing import Paired, pair_up
from clustercal.measure.radial import RANDOMS_PER_CLUSTER, randoms_in_slice, selection_keys
from clustercal.measure.redshift_errors import (
    calibrate_errors,
    is_discordant,
    photoz_offset,
    without_copied_spectra,
    without_offset,
)
from clustercal.measure.selection import sample_labels, select_clusters
from clustercal.measure.settings import Settings
from clustercal.statistics.xi_rp_pi import LineOfSight, RedshiftErrors, SeparationRows

# RR within groups of this many randoms a cluster adds 0.5% to the variance, and costs as DR does.
_GROUP_PER_CLUSTER = 5
# Galaxies are so many that shot noise is a small part of their errors.
_GROUP_PER_GALAXY = 2
# Mpc/h. The tidal term and the centres' velocities show within the first three of these, once a
# tenth of the pairs have two spectra. The pairs of photo-zs need one edge to show the errors' size.
_SPECTRA_EDGES, _PHOTOZ_EDGES, _ENOUGH_SPECTRA = (5, 10, 20), (15,), 0.3
_PROGRESS = "Counting along the line of sight: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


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
    slices = _slices(paired, 0, seed, RANDOMS_PER_CLUSTER, _GROUP_PER_CLUSTER)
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
    keys, n = selection_keys(paired.randoms, seed), len(bins.in_slice(0))
    sizes = np.bincount(paired.sample // n, minlength=bins.shape[0]).tolist()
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
        _Slice(range(first + i * n, first + (i + 1) * n), size, partial(layer, i))
        for i, size in enumerate(sizes)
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
    edges = tuple(sorted(asked.pi_edges + (_SPECTRA_EDGES if sharp else _PHOTOZ_EDGES)))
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
    sizes = [len(bins.in_slice(0)) if i < bins.shape[0] else 1 for i in range(len(place))]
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
