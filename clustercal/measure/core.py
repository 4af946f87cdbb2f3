"""Prepare the catalogues once, describe the survey, and let each statistic measure itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import ARCMIN, SQUARE_DEGREE, BoolArray, FloatArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.conditions import Tracers, fit_conditions
from clustercal.catalogs.footprint import Footprint, Region
from clustercal.catalogs.members import summarise_delta
from clustercal.catalogs.selection import is_unplaced
from clustercal.counting.patches import nearest_patch, patch_centres
from clustercal.counting.points import blocks, select_rows
from clustercal.counting.samples import bin_index, make_samples, rounding_step
from clustercal.data import Abundance, DataSet, DeltaSummary, Patches, Survey, Trend
from clustercal.data.dataset import with_notes
from clustercal.errors import InputError, log
from clustercal.measure.inputs import (
    Inputs,
    describe_proxy,
    filled_bins,
    is_on_sky,
    proxy_notes,
    require_delta,
    truth_at_pivot,
)
from clustercal.measure.pairing import (
    Paired,
    PairedGalaxies,
    density_maps,
    pair_galaxies,
    pair_on_one_sky,
)
from clustercal.measure.settings import FEWEST_PATCHES, Settings
from clustercal.statistics.base import all_statistics

# --------------------------------------------------------------------------------------------------
# Prepare the catalogues once, and let each statistic measure itself from them.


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
    bins, clusters = settings.bins, paired.clusters
    proxy = describe_proxy(clusters, settings.clusters, bins.pivot, bins.pivot_z, bins.richness)
    centres, jackknife_centres = _patch_centres(paired, settings, centres)
    galaxies = pair_galaxies(inputs, settings, paired, centres)
    notes += proxy_notes(proxy) + (galaxies.notes if galaxies else [])
    patches = describe_patches(centres)
    survey = replace(_survey(paired, inputs, settings, patches), columns=as_read.columns)
    dropped = survey.dropped + (galaxies.dropped if galaxies else ())
    paired, trends = weigh_randoms(paired, inputs, settings, centres)
    notes += jackknife_notes(settings, patches) + trend_notes(trends)

    delta = np.zeros(len(clusters)) if clusters.delta is None else clusters.delta
    richness, z, z_err, weight = (clusters[x] for x in ("richness", "z", "z_err", "weight"))
    data = DataSet(
        samples=make_samples(
            paired.bins, paired.sample, richness, z, z_err, weight, delta, inputs.limit
        ),
        config=settings.text,
        origin=settings.output.origin or f"Measured from {Path(clusters.source).name}",
        truth=truth_at_pivot(clusters.truth, proxy),
        proxy=proxy,
        galaxies=galaxies.samples if galaxies else (),
        shot_noise=paired.shot_noise(),
        survey=replace(survey, dropped=dropped, trends=trends, notes=tuple(notes)),
    )
    return data, Catalogues(
        as_read, inputs, settings, paired, galaxies, centres, jackknife_centres, comm
    )


def on_measured_sky(points: Catalogue, inputs: Inputs, settings: Settings) -> Catalogue:
    """Return the points within the region and the footprint."""
    return points.select(is_on_sky(points, inputs, settings))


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
    delta, sz_delta = delta_summaries(paired.clusters, inputs, settings)
    return Survey(
        area=area,
        area_error=settings.region.area_error * SQUARE_DEGREE if area else 0.0,
        slice_areas=slice_areas,
        split=settings.bins.split,
        patches=patches,
        dropped=paired.clusters.dropped + paired.randoms.dropped,
        abundances=abundances(paired, inputs, settings, patches),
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


# --------------------------------------------------------------------------------------------------
# What the report shows besides w(theta): trends, counts by region and cautions.

_RICHNESS_BINS_PER_DECADE = 10  # in the report's figure of the abundance
_TREND_P_VALUE = 0.001  # A trend that chance gives less often than this gets a caution.
_POINTS_FOR_AREAS = 200_000  # They give a region's share of the area to about 0.2%.


def describe_patches(centres: FloatArray) -> Patches:
    """Return the centres' positions, and the typical distance between neighbours."""
    from scipy.spatial import KDTree

    chord = KDTree(centres).query(centres, 2)[0][:, 1]
    x, y, z = centres.T
    size = 2 * np.arcsin(min(np.median(chord) / 2, 1))
    return Patches(np.arctan2(y, x) % (2 * np.pi), np.arcsin(np.clip(z, -1, 1)), float(size))


def jackknife_notes(settings: Settings, patches: Patches) -> list[str]:
    """Say where a jackknife cannot be trusted, if it is all that fits will have."""
    n, bins, method = settings.jackknife.patches, settings.bins, settings.covariance.method
    if method == "both" and not settings.keeps_jackknife:
        return [f"No jackknife is kept: {settings.n_rows} values need more patches than {n}."]
    if method != "jackknife":
        return []
    notes, widest = [], max(bins.angular_edges(i)[-1] for i in range(bins.shape[0])) / ARCMIN
    if widest * ARCMIN > patches.size:
        notes.append(
            f"The jackknife patches are about {patches.size / ARCMIN:.0f}' wide, but angles reach "
            f"{widest:.0f}'. Its errors beyond the patch size cannot be trusted without fewer "
            "[jackknife] patches or a smaller [bins] theta_max."
        )
    if n < 2 * settings.n_rows:
        notes.append(
            f"With {n} patches for {settings.n_rows} values the jackknife's inverse covariance is "
            "noisy, and parameters fitted with it scatter more than Hartlap's factor allows for, "
            "unless [jackknife] patches is raised."
        )
    return [f"{note} Or set [covariance] method = analytic." for note in notes]


def weigh_randoms(
    paired: Paired, inputs: Inputs, settings: Settings, centres: FloatArray
) -> tuple[Paired, tuple[Trend, ...]]:
    """Measure the trends with observing conditions, and apply their weights to the randoms."""
    if not settings.conditions:
        return paired, ()

    def tracers(points: Catalogue, weight: FloatArray) -> Tracers:
        values = [np.empty(len(points), dtype=np.float32) for _ in settings.conditions]
        patch, positions = np.empty(len(points), dtype=np.int16), points.points
        for rows in blocks(len(points), 1 << 21):
            patch[rows] = nearest_patch(select_rows(positions, rows), centres)
            for column, (name, condition) in zip(values, settings.conditions.items(), strict=True):
                if condition.column:
                    column[rows] = points.columns[condition.column][rows]
                else:
                    column[rows] = inputs.maps[name].at(points.ra[rows], points.dec[rows])
                if condition.missing is not None:
                    column[rows][column[rows] == condition.missing] = np.nan
        return Tracers(values, weight, patch, len(centres))

    factor, trends = fit_conditions(
        settings.conditions,
        tracers(paired.clusters, paired.clusters["weight"]),
        tracers(paired.randoms, paired.expected()),
    )
    weight = paired.randoms["weight"] * np.maximum(factor, 0)
    return replace(paired, randoms=replace(paired.randoms, weight=weight)), trends


def trend_notes(trends: tuple[Trend, ...]) -> list[str]:
    """Point to the conditions on which the density still depends."""
    cures = {True: "The trend is not linear: mask its extremes.", False: "Set its weight = T."}
    return [
        f"The cluster density still depends on {trend.name} (chi2 {trend.chi2_after:.1f} for "
        f"{trend.dof} degrees of freedom), which adds to w. {cures[trend.weighted]}"
        for trend in trends
        if chdtrc(trend.dof, trend.chi2_after) < _TREND_P_VALUE
    ]


def richness_grid(richness: FloatArray) -> FloatArray:
    """Return logarithmic edges that hold every richness."""
    low, high = float(richness.min()), float(richness.max()) * (1 + 1e-9)
    return np.geomspace(low, high, int(_RICHNESS_BINS_PER_DECADE * np.log10(high / low)) + 2)


def delta_summaries(
    clusters: Catalogue, inputs: Inputs, settings: Settings
) -> tuple[DeltaSummary | None, DeltaSummary | None]:
    """Summarise Delta over all the measured clusters, and over those matched to the SZ sample."""
    edges, matched = richness_grid(clusters["richness"]), None
    if inputs.in_sz is not None:
        require_delta(clusters, "[sz]")
        in_sz = clusters.select(np.isin(clusters["row"], inputs.clusters["row"][inputs.in_sz]))
        if len(in_sz) < 2:
            raise InputError(
                f"{settings.sz.file}: matches {len(in_sz)} of the measured clusters, too few for a "
                "mean Delta. Try [sz] match = position, or a larger radius."
            )
        matched = summarise_delta(in_sz, edges)
    return None if clusters.delta is None else summarise_delta(clusters, edges), matched


def abundances(
    paired: Paired, inputs: Inputs, settings: Settings, patches: Patches
) -> tuple[Abundance, ...]:
    """Count clusters against richness in each subregion, or in two halves of the survey."""
    bins, regions = settings.bins, settings.subregions or halves(patches)
    clusters, probe = paired.clusters, paired.randoms
    usable = paired.group >= 0
    if settings.subregions:
        clusters, probe, usable = _whole_survey(inputs, settings)
    edges = richness_grid(clusters["richness"])
    slices = bin_index(clusters["z"], bins.redshift)
    names = list(regions)
    area = _weight_by_slice(probe, usable, [*regions.values(), settings.region], bins.redshift)
    results = []
    for k, i in np.ndindex(len(names), bins.shape[0]):
        if area[k, i] == 0 and settings.subregions:
            raise InputError(f"[subregion_{names[k]}] holds no randoms. Change its ra or dec.")
        rows = (slices == i) & regions[names[k]].contains(clusters.ra, clusters.dec)
        counts = np.histogram(clusters["richness"][rows].astype(float), edges)[0].astype(float)
        if area[k, i] > 0:
            results.append(Abundance(names[k], i, float(area[k, i] / area[-1, i]), edges, counts))
    return tuple(results)


def _weight_by_slice(
    points: Catalogue, usable: BoolArray, regions: list[Region], z_edges: tuple[float, ...]
) -> FloatArray:
    sums, weight = np.zeros((len(regions), len(z_edges) - 1)), points["weight"]
    for rows in blocks(len(points)):
        for total, region in zip(sums, regions, strict=True):
            inside = usable[rows] & region.contains(points.ra[rows], points.dec[rows])
            if points.z is None:
                total += np.sum(weight[rows] * inside, dtype=float)
            else:
                slices = bin_index(points.z[rows], z_edges)
                total += np.bincount(slices + 1, weight[rows] * inside, len(z_edges))[1:]
    return sums


def halves(patches: Patches) -> dict[str, Region]:
    """Divide the survey in RA, starting from the widest gap between patches."""
    ra = np.sort(np.degrees(patches.ra))
    gaps = np.diff(ra, append=ra[0] + 360)
    start = float(ra[gaps.argmax()] + gaps.max() / 2) % 360
    middle = (start + float(np.median((ra - start) % 360))) % 360
    return {"west": Region((start, middle)), "east": Region((middle, start))}


def _whole_survey(inputs: Inputs, settings: Settings) -> tuple[Catalogue, Catalogue, BoolArray]:
    """Return the binned clusters and some randoms, inside [region] or not."""
    bins, clusters = settings.bins, inputs.clusters
    footprint, probe = inputs.footprint, inputs.randoms
    binned = bin_index(clusters["z"], bins.redshift) >= 0
    clusters = clusters.select(binned & (bin_index(clusters["richness"], bins.richness) >= 0))
    if footprint is None:
        assert probe is not None
        return clusters, probe, np.ones(len(probe), dtype=bool)
    if probe is None:
        rng = np.random.default_rng(settings.randoms.seed)
        probe = Catalogue(*footprint.draw(_POINTS_FOR_AREAS, rng))
        if footprint.depth is not None:
            probe = replace(probe, z=rng.choice(np.sort(clusters["z"]), len(probe)))
    seen = footprint.allows(clusters.ra, clusters.dec, clusters.z)
    return clusters.select(seen), probe, footprint.allows(probe.ra, probe.dec, probe.z)
