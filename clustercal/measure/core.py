"""Prepare the catalogues once, and let each statistic measure itself from them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.footprint import Footprint
from clustercal.catalogs.selection import is_unplaced
from clustercal.counting.patches import patch_centres
from clustercal.counting.samples import bin_index, make_samples, rounding_step
from clustercal.data import DataSet, Patches, Survey
from clustercal.data.dataset import with_notes
from clustercal.errors import InputError
from clustercal.measure import diagnostics
from clustercal.measure.galaxies import PairedGalaxies, pair_galaxies
from clustercal.measure.inputs import Inputs
from clustercal.measure.pairing import Paired, density_maps, pair_on_one_sky
from clustercal.measure.selection import describe_proxy, filled_bins, proxy_notes, truth_at_pivot
from clustercal.measure.settings import FEWEST_PATCHES, Settings
from clustercal.statistics.base import all_statistics

log = logging.getLogger("clustercal")

# Patches that differ from the survey by more than this share of its area describe another sky.
_SAME_AREA = 0.1


@dataclass(frozen=True, eq=False)
class Catalogues:
    """A survey that is ready for any statistic to be measured.

    Attributes
    ----------
    as_read, inputs
        The files as they were read; and with the footprint tightened, where it had empty gaps.
    settings
        The config.
    paired, galaxies
        The selected clusters, each with its sample, and their weighted randoms; any galaxies.
    centres
        Those of the sky patches, as unit vectors.
    jackknife_centres
        Fewer patches for the stored jackknife, if the config asks for too few to calibrate on.
    comm
        The mpi4py communicator, or None. Every rank must return the same result.
    """

    as_read: Inputs
    inputs: Inputs
    settings: Settings
    paired: Paired
    galaxies: PairedGalaxies | None
    centres: FloatArray
    jackknife_centres: FloatArray | None
    comm: Any


def measure_statistics(
    inputs: Inputs, settings: Settings, *, centres: FloatArray | None = None, comm: Any = None
) -> DataSet:
    """Count and estimate, with the jackknife as covariance. Arguments are `measure_catalogue`'s."""
    data, catalogues = _prepare(inputs, settings, centres, comm)
    statistics = all_statistics(settings.own.statistics)
    for statistic in statistics:
        data = with_notes(data, statistic.check_size(catalogues))
    caution(data.survey.notes, comm)
    for statistic in statistics:
        said = len(data.survey.notes)
        data = statistic.measure(data, catalogues)
        caution(data.survey.notes[said:], comm)
    return data


def _prepare(
    as_read: Inputs, settings: Settings, centres: FloatArray | None, comm: Any
) -> tuple[DataSet, Catalogues]:
    """Return a data set that has its samples and no statistic, and their catalogues."""
    inputs, table = with_lacking_redshifts(as_read, settings), as_read.limit or as_read.noise
    if table or settings.selection.unbinned:
        settings = replace(settings, bins=filled_bins(inputs.clusters, inputs.footprint, settings))
    inputs, paired, notes = pair_on_one_sky(inputs, settings)
    if table and is_unplaced(table, inputs.clusters, inputs.randoms):
        notes.append(
            "The selection varies over the sky, but no clusters or randoms name their patch, so "
            "the randoms cannot follow it. xi(R, pi) allows for that; w(theta) and cells do not."
        )
    bins = settings.bins
    proxy = describe_proxy(
        paired.clusters, settings.clusters, bins.pivot, bins.pivot_z, bins.richness
    )
    centres, jackknife_centres = _patch_centres(paired, settings, centres)
    galaxies = pair_galaxies(inputs, settings, paired, centres)
    notes += proxy_notes(proxy) + (galaxies.notes if galaxies else [])
    patches = diagnostics.describe_patches(centres)
    survey = _survey(paired, inputs, settings, patches)
    dropped = survey.dropped + (galaxies.dropped if galaxies else ())
    paired, trends = diagnostics.weigh_randoms(paired, inputs, settings, centres)
    notes += diagnostics.jackknife_notes(settings, patches) + diagnostics.trend_notes(trends)

    clusters = paired.clusters
    delta = np.zeros(len(clusters)) if clusters.delta is None else clusters.delta
    quantities = (clusters[name] for name in ("richness", "z", "z_err", "weight"))
    data = DataSet(
        samples=make_samples(paired.bins, paired.sample, *quantities, delta, inputs.limit),  # type: ignore[call-arg]
        config=settings.text,
        origin=settings.output.origin or f"Measured from {Path(clusters.source).name}",
        truth=truth_at_pivot(clusters.truth, proxy),
        proxy=proxy,
        galaxies=galaxies.samples if galaxies else (),
        shot_noise=paired.shot_noise(),
        survey=replace(
            survey, dropped=dropped, trends=trends, notes=tuple(notes), columns=as_read.columns
        ),
    )
    return data, Catalogues(
        as_read, inputs, settings, paired, galaxies, centres, jackknife_centres, comm
    )


def on_measured_sky(points: Catalogue, inputs: Inputs, settings: Settings) -> Catalogue:
    """Return the points within the region and the footprint."""
    inside = settings.region.contains(points.ra, points.dec)
    if inputs.footprint:
        inside &= inputs.footprint.allows(points.ra, points.dec, None)
    return points.select(inside)


def with_lacking_redshifts(inputs: Inputs, settings: Settings) -> Inputs:
    """Weight the clusters to stand for those of their bin of richness that lack a redshift."""
    if inputs.without_z is None:
        return inputs
    clusters, edges = inputs.clusters, settings.bins.richness
    known, lacking = (
        np.bincount(bin_index(x["richness"], edges) + 1, minlength=len(edges))
        for x in (on_measured_sky(each, inputs, settings) for each in (clusters, inputs.without_z))
    )
    # Rounded, since an exact ratio would give the counts of blind data.
    factor = np.round(1 + lacking / np.maximum(known, 1), 3)
    weight = clusters["weight"] * factor[bin_index(clusters["richness"], edges) + 1]
    return replace(inputs, clusters=replace(clusters, weight=weight))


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
    if (table := inputs.limit or inputs.noise) and table.area is not None:
        area = area or float(table.area.sum())
        if abs(table.area.sum() / area - 1) > _SAME_AREA:
            raise InputError(
                f"The patches of {settings.selection.file} cover "
                f"{table.area.sum() / SQUARE_DEGREE:,.0f} square degrees, and the measured sky "
                f"{area / SQUARE_DEGREE:,.0f}. Give each patch's area after every cut."
            )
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
        limit=inputs.limit,
        noise=inputs.noise,
        richest=float(inputs.clusters["richness"].max()),
        edge_from_clusters=bool(inputs.footprint and inputs.footprint.follows_clusters),
        maps=density_maps(paired),
        richness_step=rounding_step(paired.clusters["richness"]),
        z_step=rounding_step(paired.clusters["z"]),
    )


def effective_areas(
    footprint: Footprint | None, settings: Settings
) -> tuple[float | None, tuple[float, ...]]:
    """Return the effective area if it is known, and that of each slice if the depth varies."""
    area = None if settings.region.area is None else settings.region.area * SQUARE_DEGREE
    if footprint is None or not (footprint.measures_area or (area and footprint.depth)):
        return area, ()
    measured, shares = replace(footprint, region=settings.region).areas(settings.bins.redshift)
    area = area or measured
    return area, () if footprint.depth is None else tuple((area * shares).tolist())
