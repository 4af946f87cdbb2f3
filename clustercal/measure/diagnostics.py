"""What the report shows besides w(theta): trends, counts by region and cautions."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import ARCMIN, BoolArray, FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.conditions import Tracers, fit_conditions
from clustercal.catalogs.footprint import Region
from clustercal.catalogs.members import summarise_delta
from clustercal.counting.patches import nearest_patch
from clustercal.counting.points import blocks, select_rows
from clustercal.counting.samples import bin_index
from clustercal.data import Abundance, DeltaSummary, Patches, Trend
from clustercal.errors import InputError
from clustercal.measure.inputs import Inputs
from clustercal.measure.pairing import Paired
from clustercal.measure.selection import require_delta
from clustercal.measure.settings import Settings

_RICHNESS_BINS_PER_DECADE = 10  # in the report's figure of the abundance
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
    notes, n, bins = [], settings.jackknife.patches, settings.bins
    widest = max(bins.angular_edges(index)[-1] for index in range(bins.shape[0])) / ARCMIN
    if settings.covariance.method == "both" and not settings.keeps_jackknife:
        return [f"No jackknife is kept: {settings.n_rows} values need more patches than {n}."]
    if settings.covariance.method != "jackknife":
        return []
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
        tracers(paired.randoms, paired.expected(range(len(paired.serving)))),
    )
    weight = paired.randoms["weight"] * np.maximum(factor, 0)
    return replace(paired, randoms=replace(paired.randoms, weight=weight)), trends


def trend_notes(trends: tuple[Trend, ...]) -> list[str]:
    """Point to the conditions on which the density still depends."""
    return [
        f"The cluster density still depends on {trend.name} (chi2 {trend.chi2_after:.1f} for "
        f"{trend.dof} degrees of freedom), which adds to w. "
        + (
            "The trend is not linear: mask its extremes."
            if trend.weighted
            else "Set its weight = T."
        )
        for trend in trends
        if chdtrc(trend.dof, trend.chi2_after) < 0.001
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
            inside = weight[rows] * (
                usable[rows] & region.contains(points.ra[rows], points.dec[rows])
            )
            if points.z is None:
                total += inside.sum(dtype=float)
            else:
                total += np.bincount(bin_index(points.z[rows], z_edges) + 1, inside, len(z_edges))[
                    1:
                ]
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
    bins, clusters, footprint, probe = (
        settings.bins,
        inputs.clusters,
        inputs.footprint,
        inputs.randoms,
    )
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
