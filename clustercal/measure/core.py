"""The measurement itself, from catalogues in memory to a data vector."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.counting.patches import patch_centres
from clustercal.counting.samples import make_samples, rounding_step
from clustercal.data import DataSet, Patches, Survey
from clustercal.measure import diagnostics
from clustercal.measure.area import check_area, effective_areas, paired_areas
from clustercal.measure.cells import count_cells
from clustercal.measure.correlations import (
    estimate_blocks,
    joined_rows,
    measure_galaxy_wtheta,
    plan_blocks,
)
from clustercal.measure.coverage import density_maps, pair_on_one_sky
from clustercal.measure.depth import without_uneven_depth
from clustercal.measure.galaxies import pair_galaxies
from clustercal.measure.inputs import Inputs
from clustercal.measure.line_of_sight import measure_line_of_sight, within_limits
from clustercal.measure.pairing import Paired
from clustercal.measure.proxy import describe_proxy, proxy_notes, truth_at_pivot
from clustercal.measure.settings import FEWEST_PATCHES, Settings
from clustercal.statistics.wtheta import with_rows

log = logging.getLogger("clustercal")


def measure_statistics(
    inputs: Inputs, settings: Settings, *, centres: FloatArray | None = None, comm: Any = None
) -> DataSet:
    """Count and estimate, with the jackknife as covariance. Arguments are `measure_catalogue`'s."""
    inputs, paired, notes = pair_on_one_sky(inputs, settings)
    bins = settings.bins
    proxy = describe_proxy(
        paired.clusters, settings.clusters, bins.pivot, bins.pivot_z, bins.richness
    )
    notes += proxy_notes(proxy)
    centres, fewer = _patch_centres(paired, settings, centres)
    galaxies = pair_galaxies(inputs, settings, paired, centres)
    settings, too_many = within_limits(settings, len(centres), galaxies)
    notes += too_many + (galaxies.notes if galaxies else [])
    patches = diagnostics.describe_patches(centres)
    survey = _survey(paired, inputs, settings, patches)
    survey = replace(survey, dropped=survey.dropped + (galaxies.dropped if galaxies else ()))
    paired, trends = diagnostics.weigh_randoms(paired, inputs, settings, centres)
    notes += diagnostics.jackknife_notes(settings, patches) + diagnostics.trend_notes(trends)
    caution(notes, comm)

    blocks = plan_blocks(paired, settings, patches)
    estimates = estimate_blocks(paired, blocks, centres, settings, comm)
    rows, fitted = joined_rows(estimates, settings)
    if fewer is not None:
        coarse, _ = joined_rows(estimate_blocks(paired, blocks, fewer, settings, comm), settings)
        rows = replace(coarse, influence=rows.influence)
    clusters = paired.clusters
    delta = np.zeros(len(clusters)) if clusters.delta is None else clusters.delta
    quantities = (clusters[name] for name in ("richness", "z", "z_err", "weight"))
    samples = make_samples(paired.bins, paired.sample, *quantities, delta)  # type: ignore[call-arg]
    survey, cautions = check_area(survey, paired, inputs, settings, paired_areas(rows))
    separations = measure_line_of_sight(inputs, settings, centres, paired, comm, galaxies)
    separations, uneven = without_uneven_depth(separations, samples)
    caution(cautions := [*cautions, *uneven], comm)
    joint = measure_galaxy_wtheta(paired, galaxies, estimates, settings, comm) if galaxies else None
    data = DataSet(
        samples=samples,
        config=settings.text,
        origin=settings.output.origin or f"Measured from {Path(clusters.source).name}",
        truth=truth_at_pivot(clusters.truth, proxy),
        proxy=proxy,
        galaxy_wtheta=joint,
        galaxies=galaxies.samples if galaxies else (),
        profiles=inputs.profiles,
        shot_noise=paired.shot_noise(),
        line_of_sight=separations,
        cells=count_cells(paired, settings.cells.nside) if settings.cells.nside else None,
        survey=replace(survey, trends=trends, notes=(*notes, *cautions)),
    )
    return with_rows(data, rows, fitted)


def _patch_centres(
    paired: Paired, settings: Settings, given: FloatArray | None
) -> tuple[FloatArray, FloatArray | None]:
    """Return the centres to count by and, if those had to be more, the jackknife's own."""

    def find(count: int) -> FloatArray:
        used = replace(paired.randoms.points, weight=paired.randoms["weight"] * (paired.group >= 0))
        return patch_centres(used, count, settings.jackknife.seed)

    count = settings.jackknife.patches if given is None else len(given)
    own = partial(find, count) if given is None else given.copy
    if count >= FEWEST_PATCHES or settings.covariance.method == "jackknife":
        return own(), None
    return find(FEWEST_PATCHES), own() if settings.keeps_jackknife else None


def caution(notes: Sequence[str], comm: Any) -> None:
    """Print cautions, from one rank."""
    if comm is None or comm.rank == 0:
        for note in notes:
            log.warning("Caution: %s", note)


def _survey(paired: Paired, inputs: Inputs, settings: Settings, patches: Patches) -> Survey:
    area, slice_areas = effective_areas(inputs.footprint, replace(settings, bins=paired.bins))
    if curve := inputs.area_curve:
        slice_areas = tuple(curve.slice_means(np.array(paired.bins.redshift)).tolist())
        area = max(slice_areas)
    delta, sz_delta = diagnostics.delta_summaries(paired.clusters, inputs, settings)
    return Survey(
        area=area,
        area_error=settings.region.area_error * SQUARE_DEGREE if area else 0.0,
        slice_areas=slice_areas,
        split=settings.bins.split,
        patches=patches,
        dropped=paired.clusters.dropped + paired.randoms.dropped,
        abundances=diagnostics.abundances(paired, inputs, settings, patches),
        delta=delta,
        sz_delta=sz_delta,
        area_curve=curve,
        completeness=inputs.completeness,
        richest=float(inputs.clusters["richness"].max()),
        edge_from_clusters=bool(inputs.footprint and inputs.footprint.follows_clusters),
        maps=density_maps(paired),
        richness_step=rounding_step(paired.clusters["richness"]),
        z_step=rounding_step(paired.clusters["z"]),
    )
