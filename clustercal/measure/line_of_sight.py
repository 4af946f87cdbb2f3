"""Measure every auto- and cross-correlation of the samples in bins of R and pi."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from clustercal.arrays import FloatArray
from clustercal.clustering.deep_tree import Located
from clustercal.clustering.limits import MAX_JACKKNIFE_VALUES, MAX_SEPARATION_ROWS
from clustercal.clustering.points import select_rows
from clustercal.clustering.separations import Layer, SeparationEstimate, build_layer, estimate_xi
from clustercal.clustering.splitting import group_count
from clustercal.clustering.workers import available_workers
from clustercal.data.line_of_sight import (
    FIDUCIAL_H0,
    LineOfSight,
    SeparationRows,
    fiducial_distance,
)
from clustercal.errors import InputError
from clustercal.measure.coverage import check_coverage
from clustercal.measure.diagnostics import weigh_randoms
from clustercal.measure.inputs import Inputs
from clustercal.measure.pairing import Paired, pair_up
from clustercal.measure.radial import RANDOMS_PER_CLUSTER, randoms_in_slice, selection_keys
from clustercal.measure.redshift_errors import calibrate_errors, photoz_offset, without_offset
from clustercal.measure.selection import sample_labels, select_clusters
from clustercal.measure.settings import Settings

# RR within groups of this many randoms a cluster adds 0.5% to the variance, and costs as DR does.
_GROUP_PER_CLUSTER = 5
_PROGRESS = "Counting along the line of sight: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def measure_separations(
    inputs: Inputs,
    settings: Settings,
    centres: FloatArray,
    *,
    paired: Paired | None = None,
    comm: Any = None,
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

    Returns
    -------
    rows
        In order of first sample, second sample (never the lower), R and pi. Those with too few
        random pairs are left out, and all of them if ``[line_of_sight] edges = none``.
    realisations
        `rows.xi` with each patch left out, with shape (n_patches, n_rows).
    """
    blocks = plan_separations(settings, len(centres))
    if not blocks:
        return _joined([], len(centres))
    if paired is None:
        paired = check_coverage(pair_up(inputs, settings), settings, drawn=inputs.randoms is None)
        paired, _ = weigh_randoms(paired, inputs, settings, centres)
    paired = at_best_redshifts(paired, inputs, settings)
    bins, clusters, workers = paired.bins, paired.clusters, available_workers(comm)
    keys = selection_keys(paired.randoms, settings.randoms.seed)
    in_slices = np.bincount(paired.sample // len(bins.in_slice(0)), minlength=bins.shape[0])
    used = np.minimum(paired.counts()[1], RANDOMS_PER_CLUSTER * paired.counts()[0])
    n_groups = group_count(
        int(used.sum()) // len(in_slices), len(clusters) // len(in_slices), _GROUP_PER_CLUSTER
    )

    def layer(index: int) -> Layer:
        members = [paired.sample == sample for sample in bins.in_slice(index)]
        data = [
            Located(select_rows(clusters.points, rows), fiducial_distance(clusters["z"][rows]))
            for rows in members
        ]
        randoms = randoms_in_slice(paired, index, keys, centres)
        return build_layer(data, randoms, n_groups, centres, workers)

    r_edges = np.array(settings.line_of_sight.r_edges) / FIDUCIAL_H0
    layers: dict[int, Layer] = {}
    parts = []
    with tqdm(
        total=sum(int(in_slices[i] + in_slices[j]) for i, j in blocks), bar_format=_PROGRESS,
        delay=2, mininterval=1, disable=workers.rank > 0,
    ) as bar:  # fmt: skip
        for (i, j), pi_edges in blocks.items():
            # Only the slices within reach of one another are in memory together.
            layers = {k: kept for k, kept in layers.items() if k >= i}
            layers |= {k: layer(k) for k in {i, j} - layers.keys()}

            def advance(fraction: float, step: int = in_slices[i] + in_slices[j]) -> None:
                bar.update(min(fraction * step, bar.total - bar.n))

            estimate = estimate_xi(
                layers[i], layers[j], r_edges, pi_edges, workers, settings.jackknife.method, advance
            )
            parts.append(_rows(estimate, bins.in_slice(i), bins.in_slice(j), r_edges, pi_edges))
    return _joined(parts, len(centres))


def measure_line_of_sight(
    inputs: Inputs, settings: Settings, centres: FloatArray, paired: Paired, comm: Any = None
) -> LineOfSight | None:
    """Calibrate the photo-z errors, take out their offset, and measure xi(R, pi)."""
    offset = photoz_offset(paired.clusters)
    inputs = replace(inputs, clusters=without_offset(inputs.clusters, offset))
    rows, realisations = measure_separations(inputs, settings, centres, paired=paired, comm=comm)
    if not len(rows.xi):
        return None
    guessed = bool(settings.clusters.sigma_z)
    redshifts = calibrate_errors(paired.clusters, paired.sample.astype(int), offset, guessed)
    error = np.sqrt((len(realisations) - 1) * realisations.var(axis=0))
    return LineOfSight(rows, redshifts, error, realisations=realisations)


def within_limits(settings: Settings, n_patches: int) -> tuple[Settings, list[str]]:
    """Refuse too many rows if the config chose their bins, and otherwise leave them out."""
    try:
        plan_separations(settings, n_patches)
    except InputError as error:
        asked = settings.line_of_sight
        if asked != type(asked)():
            raise
        note = f"xi(R, pi) is not measured, so fits cannot measure the selection boost. {error}"
        return replace(settings, line_of_sight=replace(asked, edges="none")), [note]
    return settings, []


def plan_separations(settings: Settings, n_patches: int) -> dict[tuple[int, int], FloatArray]:
    """Return the edges in pi (Mpc) that each two slices reach, and refuse too many rows."""
    bins, asked = settings.bins, settings.line_of_sight
    edges, n = np.array(asked.pi_edges) / FIDUCIAL_H0, len(bins.in_slice(0))
    bounds = fiducial_distance(np.array(bins.redshift))
    blocks, n_rows = {}, 0
    for i, j in np.transpose(np.triu_indices(bins.shape[0])).tolist():
        least, most = bounds[j] - bounds[i + 1], bounds[j + 1] - bounds[i]
        if len(reached := np.flatnonzero((edges[1:] > least) & (edges[:-1] < most))):
            blocks[i, j] = edges[reached[0] : reached[-1] + 2]
            n_pairs = n * (n + 1) // 2 if i == j else n * n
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
