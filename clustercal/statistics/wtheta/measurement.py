"""Measure w(theta), a slice or two at a time; choose its covariance, blind it and describe it."""

from dataclasses import dataclass, replace
from itertools import combinations, combinations_with_replacement, product

import numpy as np

from clustercal.arrays import ARCMIN, BoolArray, FloatArray
from clustercal.counting.estimator import Estimate, estimate_wtheta
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.counting.points import RANDOMS_PER_CLUSTER
from clustercal.counting.samples import MAX_SAMPLES
from clustercal.data import Correlations, DataSet, Patches, whole_slices
from clustercal.data.dataset import with_notes
from clustercal.errors import InputError
from clustercal.measure import blinding
from clustercal.measure.core import Catalogues
from clustercal.measure.pairing import Paired, PairedGalaxies
from clustercal.measure.settings import Settings
from clustercal.statistics.wtheta import all_rows, describe_angles, with_rows
from clustercal.statistics.wtheta.covariance import add_analytic_covariance, add_galaxy_covariance
from clustercal.statistics.wtheta.prediction import validated_rows

# Unasked, slices are correlated with each other up to so many pairs of randoms and so many rows.
CHEAP_PAIRS = 5e9
CHEAP_ROWS = 1000
MAX_ROWS = 10_000  # Their covariance then takes 800 MB.


@dataclass(frozen=True, eq=False)
class Block:
    """Pairs of samples that are counted together, in one set of angular bins."""

    pairs: list[tuple[int, int]]
    edges: FloatArray
    fitted: bool


Estimates = dict[Block, Estimate]


def measure(data: DataSet, catalogues: Catalogues) -> DataSet:
    """Add the w(theta) of every two samples, and of any galaxies, with the jackknife."""
    settings, patches = catalogues.settings, data.survey.patches
    assert patches is not None
    blocks = plan_blocks(catalogues.paired, settings, patches)
    found = {block: _estimate(catalogues, block, catalogues.centres) for block in blocks}
    rows, fitted = joined_rows(found, settings)
    if (fewer := catalogues.jackknife_centres) is not None:
        coarse = {block: _estimate(catalogues, block, fewer) for block in blocks}
        rows = replace(joined_rows(coarse, settings)[0], influence=rows.influence)
    if galaxies := catalogues.galaxies:
        data = replace(data, galaxy_wtheta=_joint_rows(catalogues, galaxies, found))
    return with_rows(data, rows, fitted)


def add_covariance(data: DataSet, settings: Settings) -> DataSet:
    """Give the angular rows the covariance that ``[covariance] method`` asks for."""
    if settings.covariance.method != "jackknife":
        data = add_analytic_covariance(data, keep_jackknife=settings.keeps_jackknife)
        return add_galaxy_covariance(data) if data.galaxy_wtheta else data
    rows = data.require("wtheta")
    if (empty := rows.pairs == 0).any():
        note = (
            f"Fits leave out {empty.sum()} rows, of {describe_angles(data.samples, rows, empty)}: "
            "they hold no pairs, so the jackknife cannot see their shot noise."
        )
        data = with_notes(replace(data, wtheta=rows.with_rough(empty, 1.0)), [note])
    if joint := data.galaxy_wtheta:
        joint = replace(joint.with_rough(joint.pairs == 0, 1.0), influence=None)
    return replace(data, galaxy_wtheta=joint)


def plan_blocks(paired: Paired, settings: Settings, patches: Patches) -> list[Block]:
    """Return a block for each slice, then for each two slices, the fitted ones first."""
    bins, cross = paired.bins, settings.cross_slices
    blocks = [
        Block(list(combinations_with_replacement(bins.in_slice(i), 2)), bins.angular_edges(i), True)
        for i in range(bins.shape[0])
    ]
    # Neighbours overlap at the far slice's near edge, where its smallest angle was chosen.
    for i, j in _slice_pairs(paired, settings, patches):
        pairs = list(product(bins.in_slice(i), bins.in_slice(j)))
        blocks.append(Block(pairs, bins.angular_edges(j, cross.n_theta), cross.fit and j == i + 1))
    if (n_rows := sum(len(b.pairs) * (len(b.edges) - 1) for b in blocks)) > MAX_ROWS:
        raise InputError(
            f"{n_rows:,} rows with those between slices; the limit is {MAX_ROWS:,}. "
            "Set [cross_slices] pairs = adjacent or none."
        )
    return sorted(blocks, key=lambda block: not block.fitted)


def _slice_pairs(paired: Paired, settings: Settings, patches: Patches) -> list[tuple[int, int]]:
    bins, cross = paired.bins, settings.cross_slices
    every = list(combinations(range(bins.shape[0]), 2))
    choices = {"all": every, "adjacent": [(i, j) for i, j in every if j == i + 1], "none": []}
    if cross.pairs != "auto":
        return choices[cross.pairs]
    in_group = np.minimum(paired.counts()[1], RANDOMS_PER_CLUSTER * paired.served())
    # Samples that share their randoms count them once.
    counted = [
        sum({paired.serving[s]: in_group[s] for s in bins.in_slice(i)}.values())
        for i in range(bins.shape[0])
    ]
    area, n = len(patches.ra) * patches.size**2, np.bincount(bins.places[:, 0]).max()
    for pairs in (every, choices["adjacent"]):
        work = sum(
            float(counted[i]) * counted[j] * np.pi * bins.angular_edges(j)[-1] ** 2 / area
            for i, j in pairs
        )
        n_rows = len(pairs) * n**2 * cross.n_theta
        if work < CHEAP_PAIRS and n_rows <= CHEAP_ROWS and 2 * n <= MAX_SAMPLES:
            return pairs
    return choices["adjacent" if cross.fit else "none"]


def _estimate(catalogues: Catalogues, block: Block, centres: FloatArray) -> Estimate:
    """Count the pairs of a block. Its last tracer may be the galaxies of a slice."""
    paired, settings, galaxies = catalogues.paired, catalogues.settings, catalogues.galaxies
    tracers = sorted({tracer for pair in block.pairs for tracer in pair})
    samples = [each for each in tracers if each < len(paired.serving)]
    points, randoms = paired.points(samples)
    names, served = list(map(paired.bins.describe, samples)), paired.served()[samples].tolist()
    if galaxies and (index := tracers[-1] - len(paired.serving)) >= 0:
        own, own_randoms = galaxies.points(index, settings.galaxies.multiple)
        points, randoms = [*points, own], [*randoms, own_randoms]
        names.append(f"the galaxies of slice {galaxies.samples[index].slice_index + 1}")
        # Galaxies have little shot noise, so their randoms go in small groups.
        served.append(galaxies.samples[index].count // 25)
    return estimate_wtheta(
        points,
        randoms,
        [(tracers.index(a), tracers.index(b)) for a, b in block.pairs],
        block.edges,
        centres,
        names=names,
        engine=settings.counting.engine,
        method=settings.jackknife.method,
        served=served,
        comm=catalogues.comm,
    )


def _joint_rows(catalogues: Catalogues, galaxies: PairedGalaxies, found: Estimates) -> Correlations:
    """Correlate each slice's galaxies with its clusters and themselves, in the slice's angles.

    The fitted rows that were `found` for the clusters come first, so that one jackknife covers all.
    They are counted again if the galaxies bring more patches.
    """
    bins, blocks = catalogues.paired.bins, [each for each in found if each.fitted]
    for tracer, sample in enumerate(galaxies.samples, len(bins.places)):
        pairs = [(each, tracer) for each in (*bins.in_slice(sample.slice_index), tracer)]
        blocks.append(Block(pairs, bins.angular_edges(sample.slice_index), True))
    known = found if len(galaxies.centres) == len(catalogues.centres) else {}
    every = {x: known.get(x) or _estimate(catalogues, x, galaxies.centres) for x in blocks}
    return joined_rows(every, catalogues.settings)[0]


def joined_rows(found: Estimates, settings: Settings) -> tuple[Correlations, BoolArray]:
    """Return every block's rows with their joint covariance, and which of them are fitted."""
    estimates = list(found.values())
    patches = len(estimates[0].realisations)
    rows = [
        (*pair, k, block.edges[k], block.edges[k + 1], block.fitted)
        for block in found
        for pair in block.pairs
        for k in range(len(block.edges) - 1)
    ]
    first, second, angle_bin, low, high, fitted = map(np.array, zip(*rows, strict=True))
    realisations = np.hstack([e.realisations.reshape(patches, -1) for e in estimates])
    influence = np.hstack([e.influence.reshape(patches, -1) for e in estimates])
    measured = Correlations(
        first=first,
        second=second,
        angle_bin=angle_bin,
        theta_min=low,
        theta_max=high,
        w=np.concatenate([estimate.w.ravel() for estimate in estimates]),
        pairs=np.concatenate([estimate.pairs.ravel() for estimate in estimates]),
        covariance=jackknife_covariance(realisations),
        covariance_method=f"{settings.jackknife.method} jackknife",
        patches=patches,
        random_share=np.concatenate([estimate.random_share.ravel() for estimate in estimates]),
        # It is only of first order, and with seven digits takes half the room in a file.
        influence=influence.astype(np.float32).astype(float).T,
    )
    return measured, fitted


def _reference(data: DataSet) -> blinding.Reference:
    return blinding.Reference(blinding.reference_model(data).predict, blinding.CLUSTERING_PRIORS)


def _pair_rows(rows: Correlations) -> blinding.PairRows:
    assert rows.random_share is not None
    share = blinding.rounded(rows.random_share, 3)
    return blinding.PairRows(rows.first, rows.second, rows.angle_bin, rows.w, share, rows.error)


def blind(hidden: DataSet, blinder: blinding.Blinder) -> DataSet:
    """Shift all rows, those between slices too, and scale their jackknife to the blind counts."""
    true = blinder.true
    if true.wtheta is None:
        return hidden
    rows = all_rows(true, true.wtheta)
    pairs = _pair_rows(rows)
    w, scale = blinding.shifted_pairs(
        pairs, _reference(replace(true, wtheta=rows)), hidden, blinder
    )
    # The jackknife of a sparse row tells how many pairs it holds.
    kept = scale * (pairs.expected(true) >= blinding.FEW_PAIRS)
    shot = np.diag((kept == 0) / pairs.expected(hidden))
    rows = replace(
        rows,
        w=w,
        pairs=pairs.weighted(hidden, w),
        random_share=pairs.share,
        covariance=rows.covariance * np.outer(kept, kept) + shot,
        influence=None if rows.influence is None else rows.influence * kept[:, np.newaxis],
    )
    return with_rows(hidden, rows, np.arange(len(w)) < len(true.wtheta.w))


def match_chi2(hidden: DataSet, true: DataSet) -> DataSet:
    """Scale the blind residuals, if a fit could use any rows."""

    def fitted_rows(data: DataSet) -> blinding.FittedRows:
        rows = data.require("wtheta")
        used = np.flatnonzero(rows.usable & validated_rows(data.samples, rows))
        covariance = rows.covariance[np.ix_(used, used)]
        return blinding.FittedRows(_reference(data), rows.w, lambda w: w.take(used, -1), covariance)

    rows, both = hidden.require("wtheta"), (fitted_rows(hidden), fitted_rows(true))
    if not all(len(each.covariance) for each in both):
        return hidden
    w = blinding.with_matched_chi2(*both)
    return replace(hidden, wtheta=replace(rows, w=w, pairs=_pair_rows(rows).weighted(hidden, w)))


def summary(data: DataSet) -> list[str]:
    """Give the correlations between slices, and say which covariance the rows have."""
    if (rows := data.wtheta) is None:
        return []
    between = _between_slices(data, rows) + _between_slices(data, data.cross_slices)
    if between and data.blind:  # Their errors follow the shift.
        between = ["The report shows the correlations between slices."]
    if not between and data.samples[-1].slice_index:
        between = ["Correlations between slices were not measured; see [cross_slices] pairs."]
    source = f", {rows.patches} patches" if rows.patches else " covariance"
    vector = f"{len(rows.w)} values of w(theta); {rows.covariance_method}{source}"
    if rows.jackknife:
        vector += f" for {'all' if rows.usable.all() else rows.usable.sum()} of them"
        vector += f"; {rows.jackknife.method}, {rows.jackknife.patches} patches"
    return [*between, vector]


def _between_slices(data: DataSet, rows: Correlations | None) -> list[str]:
    if rows is None:
        return []
    merged, _ = whole_slices(data.samples, rows, data.shot_noise)
    return [
        f"Slices {merged.first[k] + 1} x {merged.second[k] + 1}, "
        f"{merged.theta_min[k] / ARCMIN:.0f}'-{merged.theta_max[k] / ARCMIN:.0f}': "
        f"w = {merged.w[k]:.3f} +- {merged.error[k]:.3f}"
        for k in range(len(merged.w))
    ]


def galaxy_summary(data: DataSet) -> list[str]:
    """Say how many galaxies there are, and in how many rows."""
    if not data.galaxies:
        return []
    counts = ", ".join(f"{each.count:,} in slice {each.slice_index + 1}" for each in data.galaxies)
    separations = data.line_of_sight and data.line_of_sight.rows
    values = [
        f"{np.count_nonzero(data.galaxy_ends(rows))} values of {name}"
        for name, rows in (("w(theta)", data.galaxy_wtheta), ("xi(R, pi)", separations))
        if rows
    ]
    sky = f"over {data.galaxies[0].overlap:.0%} of the clusters' sky"
    return [f"Galaxies: {counts}, {sky}; they are in {' and '.join(values)}"]
