"""Find the samples that lack many of their bin's clusters, whose counts must not be fitted.

The model counts every halo in a bin. A catalogue shows in three ways that it holds fewer: the
config's cuts drop rows, its clusters crowd a detection threshold, or its numbers fall off towards
small values of the observable, where a complete sample's keep rising.
"""

from dataclasses import replace

import numpy as np
from scipy.special import bdtr

from clustercal.arrays import BoolArray, FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.healpix import pixel_of
from clustercal.counting.samples import bin_index
from clustercal.data import DataSet, Sample
from clustercal.data.survey import DensityMaps
from clustercal.measure.inputs import Inputs
from clustercal.measure.settings import Settings

# Losing this share of the counts moves ln M by about 0.02.
_MOST_LOST = 0.05
# A pixel with this share of a typical one's randoms is inside the survey, not on its edge.
_WELL_COVERED = 0.75
# Signal scatters by about this factor at a fixed observable. So if this share of a bin lies within
# it of the threshold, about as many have fallen below.
_NEAR_THRESHOLD, _MOST_NEAR = 1.25, 0.1
# Under a soft limit, with a scatter of 0.2 and counts that fall as observable^-3, 90% of clusters
# are found at this factor above the median of those that are found. An SZ or X-ray survey's
# depth varies too: ACT DR5 is 90% complete from 1.5 times its median (Hilton et al. 2021).
_COMPLETE_ABOVE_MEDIAN = {"optical": 1.2, "gas": 1.5}
_FEWEST_FOR_A_LIMIT = 30
# Within this factor in the observable, only a sharp cut raises the numbers by this factor.
_STEP_WIDTH, _STEP_HEIGHT = 1.05, 1.2
# The chance of a false alarm from `_thins_out`. SZ and X-ray samples are seldom complete.
_CHANCE = {"optical": 0.003, "gas": 0.02}


def with_incompleteness(data: DataSet, inputs: Inputs, settings: Settings) -> DataSet:
    """Record which samples are incomplete, where counts could otherwise be fitted as they are."""
    if data.survey.area is None or inputs.completeness:
        return data
    maps = data.survey.maps
    clusters, rows = (
        each.select(_on_sky(each, inputs, settings, maps))
        for each in (inputs.clusters, inputs.uncut or inputs.clusters)
    )
    kept = rows.select(np.isin(rows["row"], clusters["row"])) if inputs.uncut else clusters
    reasons = []
    for sample in data.samples:
        reason = _lost_to_cuts(clusters, rows, sample)
        # Weights above 1 are the catalogue's own correction for what it misses.
        if sample.mean_weight < 1 + _MOST_LOST:
            if inputs.uncut:
                reason = reason or _near_threshold(kept, sample)
            reason = reason or _below_limit(clusters, sample, settings.clusters.selection)
        reasons.append(reason and f"Sample {sample.name} is incomplete: {reason}.")
    if not any(reasons):
        return data
    return replace(data, survey=replace(data.survey, incomplete=tuple(reasons)))


def _on_sky(
    rows: Catalogue, inputs: Inputs, settings: Settings, maps: DensityMaps | None
) -> BoolArray:
    """Say which rows lie on the measured sky: a cut that only narrows the sky loses nothing."""
    inside = settings.region.contains(rows.ra, rows.dec)
    if inputs.footprint:
        inside &= inputs.footprint.allows(rows.ra, rows.dec, np.nan_to_num(rows["z"]))
    if maps:
        covered = maps.pixel[maps.randoms > _WELL_COVERED]
        inside &= np.isin(pixel_of(maps.nside, rows.ra, rows.dec), covered)
    return inside


def _in_bin(rows: Catalogue, sample: Sample) -> FloatArray:
    """Return 1 in the bin and 0 outside. A row that lacks a value gets the others' mean."""
    chance = np.ones(len(rows))
    for name, edges in (("z", sample.z_range), ("richness", sample.richness_range)):
        known, inside = rows[name] > 0, bin_index(rows[name], edges) == 0
        chance *= np.where(known, inside, np.sum(inside & known) / max(known.sum(), 1))
    return chance


def _lost_to_cuts(clusters: Catalogue, rows: Catalogue, sample: Sample) -> str:
    weight = clusters["weight"][_in_bin(clusters, sample) == 1]
    found, listed = max(np.count_nonzero(weight), weight.sum()), _in_bin(rows, sample).sum()
    if found >= (1 - _MOST_LOST) * listed:
        return ""
    return (
        f"[clusters] cuts or weights of 0 leave out as many as {1 - found / listed:.0%} of its rows"
    )


def _near_threshold(kept: Catalogue, sample: Sample) -> str:
    inside = _in_bin(kept, sample) == 1
    for name, signal in kept.columns.items():
        known = signal > 0
        if not (np.any(known & inside) and np.ptp(signal[known])):
            continue
        threshold = signal[known].min()
        near = np.mean(signal[known & inside] < _NEAR_THRESHOLD * threshold)
        if near > _MOST_NEAR and not _thins_out(signal[known], threshold, _CHANCE["optical"]):
            return f"{near:.0%} of its clusters lie just above the limit {name} = {threshold:.3g}"
    return ""


def _below_limit(clusters: Catalogue, sample: Sample, selection: str) -> str:
    """Compare the bin's lower edge with the catalogue's limit in the far half of the slice."""
    if not len(clusters):
        return ""
    z, richness = clusters["z"], clusters["richness"].astype(float)
    (z_min, z_max), edge = sample.z_range, sample.richness_range[0]
    nearer = np.flatnonzero(z < z_max)
    count = max(int(np.sum(z[nearer] >= z_min)) // 2, _FEWEST_FOR_A_LIMIT)
    far = richness[nearer[np.argsort(z[nearer])[-count:]]]
    # With no sharp cut, the floor is the least value but for a few strays.
    cut = _sharp_cut(richness)
    floor = cut or float(np.quantile(richness, 0.01))
    if len(far := far[far >= floor]) and _thins_out(far, floor, _CHANCE[selection]):
        limit = _COMPLETE_ABOVE_MEDIAN[selection] * float(np.median(far))
    else:
        limit = cut if np.any((richness >= edge) & (richness < cut / _STEP_WIDTH)) else 0.0
    if limit <= edge:
        return ""
    return f"at the far side of its slice, the catalogue thins out below {limit:.3g}"


def _sharp_cut(values: FloatArray) -> float:
    """Return the value at which the numbers plainly jump by `_STEP_HEIGHT` or more, or 0."""
    values = np.sort(values)
    bounds = np.searchsorted(values, np.outer([1 / _STEP_WIDTH, 1, _STEP_WIDTH], values))
    below, above = np.diff(bounds, axis=0)
    excess = above - _STEP_HEIGHT * below - 3 * np.sqrt(above + _STEP_HEIGHT**2 * below)
    return float(values[excess.argmax()]) if excess.max() > 0 else 0.0


def _thins_out(values: FloatArray, floor: float, chance: float) -> bool:
    """Say whether the number in each interval of ln(value) falls towards `floor`.

    Above a sharp cut it rises instead, so at least half of the values under the median lie in the
    lower half of that interval.
    """
    lower = values[values < np.median(values)]
    lowest = np.sum(lower <= np.sqrt(floor * np.median(values)))
    return bool(bdtr(lowest, len(lower), 0.5) < chance)
