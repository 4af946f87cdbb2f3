"""Decide whether the counts can be fitted, given the area and the completeness; and blind them.

The model counts every halo in a bin. A catalogue shows in three ways that it holds fewer: the
config's cuts drop rows, its clusters crowd a detection threshold, or its numbers fall off towards
small values of the observable, where a complete sample's keep rising.
"""

from dataclasses import replace

import numpy as np
from scipy.special import bdtr

from clustercal.arrays import SQUARE_DEGREE, BoolArray, FloatArray, IntArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.healpix import pixel_of
from clustercal.counting.samples import bin_index
from clustercal.data import DataSet, Sample, Survey
from clustercal.data.dataset import with_notes
from clustercal.data.survey import DensityMaps, Limit
from clustercal.errors import InputError
from clustercal.judgements import COMPLETE_ABOVE_MEDIAN, INCOMPLETE_SHARE
from clustercal.measure import blinding
from clustercal.measure.blinding import LN_RICHNESS, MASS_SLOPE, Z_SLOPE, Blinder, Reference
from clustercal.measure.core import Catalogues, caution, on_measured_sky
from clustercal.measure.inputs import Inputs, is_on_sky
from clustercal.measure.pairing import Paired
from clustercal.measure.settings import Settings
from clustercal.selection.binning import NEARBY_Z
from clustercal.selection.signal_to_noise import SZ_RELATIONS
from clustercal.statistics.counts import Unbinned
from clustercal.statistics.wtheta import paired_areas

# A pixel with this share of a typical one's randoms is inside the survey, not on its edge.
_WELL_COVERED = 0.75
# Signal scatters by about this factor at a fixed observable. So if this share of a bin lies within
# it of the threshold, about as many have fallen below.
_NEAR_THRESHOLD, _MOST_NEAR = 1.25, 0.1
_FEWEST_FOR_A_LIMIT = 30  # The fewest clusters in which a limit is looked for.
# Within this factor in the observable, only a sharp cut raises the numbers by this factor.
_STEP_WIDTH, _STEP_HEIGHT = 1.05, 1.2
# The chance of a false alarm from `_thins_out`. SZ and X-ray samples are seldom complete.
_CHANCE = {"optical": 0.003, "gas": 0.02}


# How well the area is known from a footprint, and from the pairs of randoms.
_FOOTPRINT_ERROR = 0.01
_DRAWN_EDGE_ERROR = 0.04  # where the clusters themselves drew its edge
_PAIRS_ERROR = 0.06  # relative, like the other two
# For blinding: loose priors as (centre, width), and the step to which noise x count is rounded.
_REFERENCE_PRIORS = {LN_RICHNESS: (4.2, 1.0), MASS_SLOPE: (0.8, 0.15), Z_SLOPE: (0.0, 1.5)}
_NOISE_STEP = 0.02
_GRID_NODES = 24  # in redshift and in the observable, for the splines of unbinned counts


def measure(data: DataSet, catalogues: Catalogues) -> DataSet:
    """Check the area against the pairs of randoms, and mark the samples that are incomplete."""
    inputs, settings = catalogues.inputs, catalogues.settings
    covered = paired_areas(data.require("wtheta"))
    survey, notes = check_area(data.survey, catalogues.paired, inputs, settings, covered)
    data = with_notes(replace(data, survey=survey), notes)
    data = with_incompleteness(data, catalogues.as_read, settings)
    if settings.selection.unbinned and settings.blinding.phrase:
        data = with_notes(data, ["Single clusters cannot be blinded, so the counts stay binned."])
    elif settings.selection.unbinned:
        data = replace(data, unbinned=_unbinned(catalogues))
    modelled = [data.proxy.describes(each.richness_range[0], None) for each in data.samples]
    if reason := data.survey.why_incomplete(np.flatnonzero(modelled)):
        caution([reason], catalogues.comm)
    return data


def _unbinned(catalogues: Catalogues) -> Unbinned:
    """Return every cluster within the outer edges of the bins, even in bins that are left out.

    One that lacks a redshift is weighted by the share of its bin's others that lie in the slices.
    """
    inputs, settings, bins = catalogues.inputs, catalogues.settings, catalogues.paired.bins
    every = on_measured_sky(catalogues.as_read.clusters, inputs, settings)
    every = every.select(bin_index(every["richness"], bins.richness) >= 0)
    sliced = bin_index(every["z"], bins.redshift) >= 0
    if inputs.footprint:
        sliced &= inputs.footprint.allows(every.ra, every.dec, every["z"])
    rows = np.array([every[name][sliced] for name in ("richness", "z", "weight")], float)
    if inputs.without_z:
        richness = on_measured_sky(inputs.without_z, inputs, settings)["richness"]
        index, size = bin_index(every["richness"], bins.richness), len(bins.richness)
        share = np.bincount(index, sliced, size) / np.maximum(np.bincount(index, None, size), 1)
        rows = np.c_[rows, [richness, np.nan * richness, share[bin_index(richness, bins.richness)]]]
    richness, z, weight = rows[:, rows[2] > 0]
    # The grid reaches beyond the clusters, for simulations.
    ends = np.clip([richness.min() / 2, 2 * richness.max()], bins.richness[0], bins.richness[-1])
    near, far = np.add([bins.redshift[0], bins.redshift[-1]], NEARBY_Z)
    z_grid = np.geomspace(near, far, _GRID_NODES) - NEARBY_Z
    ln_richness_grid = np.log(np.geomspace(ends[0], ends[1], _GRID_NODES))
    return Unbinned(richness, z, weight, bins.richness, ln_richness_grid, z_grid)


def summary(data: DataSet) -> list[str]:
    """Say whether the file holds single clusters."""
    if (rows := data.unbinned) is None:
        return []
    return [
        f"Unbinned counts of {len(rows.z):,} clusters, {np.isnan(rows.z).sum():,} with no "
        "redshift. The file holds their values, and is as private as the catalogue"
    ]


def with_incompleteness(data: DataSet, inputs: Inputs, settings: Settings) -> DataSet:
    """Record which samples are incomplete, where counts could otherwise be fitted as they are."""
    if data.survey.area is None or inputs.completeness or inputs.noise:
        return data
    if inputs.limit:
        return _checked_against_limit(data, inputs.clusters, inputs.limit)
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
        if sample.mean_weight < 1 + INCOMPLETE_SHARE:
            if inputs.uncut:
                reason = reason or _near_threshold(kept, sample)
            reason = reason or _below_limit(clusters, sample, settings.clusters.selection)
        reasons.append(reason and f"Sample {sample.name} is incomplete: {reason}.")
    if not any(reasons):
        return data
    return replace(data, survey=replace(data.survey, incomplete=tuple(reasons)))


def _checked_against_limit(data: DataSet, clusters: Catalogue, limit: Limit) -> DataSet:
    """Mark all samples as incomplete if the numbers fall towards a limit, which is too low."""
    z, edge = clusters["z"], min(each.richness_range[0] for each in data.samples)
    edges = (limit.edge(patch, z) for patch in range(len(limit.names)))
    complete = np.max([np.exp(ln_limit + 2 * width) for ln_limit, width in edges], axis=0)
    excess = clusters["richness"] / np.maximum(complete, edge)
    excess = excess[(excess >= 1) & (z >= limit.grid[0]) & (z < limit.grid[-1])]
    if len(excess) < _FEWEST_FOR_A_LIMIT or not _thins_out(excess, 1.0, _CHANCE["optical"]):
        return data
    reason = "The catalogue thins out above [selection] limit, which is too low or in another unit."
    return replace(data, survey=replace(data.survey, incomplete=(reason,) * len(data.samples)))


def _on_sky(
    rows: Catalogue, inputs: Inputs, settings: Settings, maps: DensityMaps | None
) -> BoolArray:
    """Say which rows lie on the measured sky: a cut that only narrows the sky loses nothing."""
    inside = is_on_sky(rows, inputs, settings, np.nan_to_num(rows["z"]))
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
    if found >= (1 - INCOMPLETE_SHARE) * listed:
        return ""
    lost = 1 - found / listed
    return f"[clusters] cuts or weights of 0 leave out as many as {lost:.0%} of its rows"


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
        limit = COMPLETE_ABOVE_MEDIAN[selection] * float(np.median(far))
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


def check_area(
    survey: Survey, paired: Paired, inputs: Inputs, settings: Settings, covered: FloatArray
) -> tuple[Survey, list[str]]:
    """Withhold an area that the footprint or the randoms rule out, so that no counts are fitted.

    `covered` is what each sample's randoms show. It includes any holes much smaller than the
    angles, as an outline does, so a stated area may be less by up to [region] max_holes.
    """
    if survey.area is None:
        return survey, []
    limits = []
    is_stated = settings.region.area or inputs.area_curve
    if inputs.footprint is not None and (is_stated or not inputs.footprint.measures_area):
        within = replace(inputs.footprint, region=settings.region)
        outline, _ = within.areas(paired.bins.redshift, trials=100_000)
        # A rough outline settles it, unless the area is near either limit or beyond.
        if not 1.03 - settings.region.max_holes < survey.area / outline < 0.97:
            outline, _ = within.areas(paired.bins.redshift)
        error = _DRAWN_EDGE_ERROR if survey.edge_from_clusters else _FOOTPRINT_ERROR
        limits.append(("the footprint holds", np.array([survey.area / outline]), error))
    # Randoms that are split too may keep to a part of the sky, and drawn ones fill the footprint.
    # Those that follow a selection function keep to its deeper parts.
    table = inputs.limit or inputs.noise
    is_whole = survey.split not in paired.randoms.columns and not (table and len(table.names) > 1)
    if inputs.randoms is not None and is_whole:
        slices = map(paired.bins.in_slice, range(paired.bins.shape[0]))
        covered = np.array([covered[samples].max() for samples in slices])
        limits.append(("the randoms cover", survey.areas(len(covered)) / covered, _PAIRS_ERROR))
    if not limits:
        return survey, []
    # Each is an upper limit, so only the tightest can show the area to be too small.
    least = 1 - settings.region.max_holes if settings.region.area else 0
    too_small = max(ratio.max() for _, ratio, _ in limits) < least
    for what, ratio, error in limits:
        if too_small or ratio.max() > 1 + error:
            stated = survey.areas(len(ratio))[ratio.argmax()] if len(ratio) > 1 else survey.area
            where = f" of slice {ratio.argmax() + 1}" * (len(ratio) > 1 and not too_small)
            note = (
                f"The effective area{where} is {stated / SQUARE_DEGREE:,.0f} square degrees, but "
                f"{what} about {stated / ratio.max() / SQUARE_DEGREE:,.0f}. It is left out, so "
                "counts cannot be fitted. Set [region] area to what is left after every cut"
                f"{', or raise [region] max_holes if small holes explain it' * bool(too_small)}."
            )
            return replace(survey, area=None, area_error=0.0, slice_areas=()), [note]
    return survey, []


def blind(hidden: DataSet, blinder: Blinder) -> DataSet:
    """Shift the counts, and withhold all that would show the true ones.

    Counts that no model could fit stay true, and the area goes, so that no fit can use them.
    """
    if (counts := _blind_counts(blinder)) is None:
        no_area = replace(hidden.survey, area=None, area_error=0.0, slice_areas=(), area_curve=None)
        return replace(hidden, survey=no_area)
    # The noise in the maps of the randoms would show their number, and so the clusters'.
    survey = replace(hidden.survey, dropped=(), abundances=(), delta=None, sz_delta=None, maps=None)
    true, noise = blinder.true.samples, hidden.shot_noise
    if noise is not None:
        # The randoms' small part of the noise would show the ratios of the true counts.
        excess = np.ceil(np.diag(noise) * [x.count for x in true] / _NOISE_STEP) * _NOISE_STEP
        noise = np.diag(excess / counts)
    samples = tuple(replace(each, count=int(n)) for each, n in zip(true, counts, strict=True))
    return replace(hidden, samples=samples, survey=survey, shot_noise=noise)


def _blind_counts(blinder: Blinder) -> IntArray | None:
    """Return the blind counts, or None where no counts can be fitted."""
    data, samples = blinder.true, blinder.true.samples
    if data.survey.area is None:
        return None
    binned = replace(data, profiles=None, unbinned=None)
    try:
        model = blinding.reference_model(binned, "richness_mass")
    except InputError:  # The forward model refuses these samples, as it would in any fit.
        return None
    areas = data.survey.areas(samples[-1].slice_index + 1)
    area = np.array([areas[each.slice_index] / each.mean_weight for each in samples])
    # An empty bin, as a SACC file may have, needs an error and a logarithm too.
    count = np.array([max(each.count, 0.5) for each in samples])

    def predict(values: blinding.Values) -> FloatArray:
        return np.maximum(area * model.clusters(values).density, 1e-10)

    error = np.hypot(count**0.5, blinding.MODEL_ERROR * count)
    priors = _REFERENCE_PRIORS
    if data.survey.noise:
        one_minus_b, _, mass_slope, z_slope, _ = SZ_RELATIONS[data.survey.noise.relation].parameters
        widths = {one_minus_b: 0.3, mass_slope: 0.15, z_slope: 1.0}
        priors = {each: (each.default, width) for each, width in widths.items()}
    before, after = blinder.predictions(Reference(predict, priors), count, error, 0)
    # The residual in ln(count) is scaled to the Poisson error of the new count.
    moved = after * (count / before) ** np.sqrt(before / after)
    # Whole numbers: exact products would let the true ones be found by trial.
    return np.maximum(np.rint(moved), 2).astype(int)
