"""Does the result survive other choices in the measurement? Baxter et al. (2016), 7.5 and 7.6."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from clustercal import measure
from clustercal.catalogs.footprint import Region
from clustercal.config import parse_config
from clustercal.data import DataSet
from clustercal.data.samples import FIDUCIAL_H0
from clustercal.errors import InputError
from clustercal.measure.core import halves
from clustercal.report.page import Finding, Item
from clustercal.report.results import CALIBRATIONS, CLUSTERING
from clustercal.report.tables import Table, signed, with_error
from clustercal.studies import Json, MeasuringSettings, Outcome, Study, fits

Settings = MeasuringSettings

# The jackknife is repeated with this share of the patches.
FEWER_PATCHES = 0.9
# A region keeps at least so many for each value of w(theta), so that its covariance can be
# inverted.
PATCHES_PER_ROW = 3
# A larger difference between two fits earns a caution.
TENSION_SIGMAS = 3.0


def _angle_cut(study: Study, end: int) -> Json:
    """Fit without the first (`end` = 0) or last (-1) angular bin that the pipeline uses."""
    data, kept = study.base.data, study.base.kept(study.statistic)
    rows, keep = data.require(study.statistic), np.ones(len(kept), dtype=bool)
    pair = rows.first * len(data.tracers) + rows.second
    for each in np.unique(pair[kept]):
        if len(used := np.flatnonzero(kept & (pair == each))) > 1:
            keep[used[end]] = False
    if keep.all():
        raise InputError("The fit has only one angular bin.")
    cut = replace(
        data, **{study.statistic: rows.select(keep)}, cross_slices=None, cross_covariance=None
    )
    return fits.estimate(study, study.weighted_by(), data=cut)


def _separation_cut(study: Study, option: str) -> Json:
    """Fit xi(R, pi) without the bin at the limit that an option sets."""
    rows = study.base.data.require("line_of_sight").rows
    edges = np.unique(getattr(rows, option)[study.base.fitted_rows("line_of_sight").merge.order])
    if len(edges) < 2:
        raise InputError("The fit has only one such bin.")
    limit = edges[1 if option == "r_min" else -2] * FIDUCIAL_H0
    return fits.estimate(study, {f"{study.base.section('clustering_like')}.{option}": limit})


def _scale_cuts(study: Study) -> dict[str, Callable[[], Json]]:
    if study.statistic != "line_of_sight":
        ends = {"smallest": 0, "largest": -1}
        return {f"without the {k} angles": partial(_angle_cut, study, x) for k, x in ends.items()}
    limits = {"smallest R": "r_min", "largest R": "r_max", "largest π": "pi_max"}
    return {f"without the {k}": partial(_separation_cut, study, x) for k, x in limits.items()}


def nested_shift(shift: Json, whole: Json, part: Json) -> Json:
    """Return the error and the significance of the shift from a fit to that of some of its rows.

    Notes
    -----
    The two fits share those rows, so the variances subtract (Gratton & Challinor 2020). Errors
    change a little with the point at which they are taken, so a tenth of one is the least.
    """
    error = {k: np.sqrt(max(part[k] ** 2 - whole[k] ** 2, (0.1 * whole[k]) ** 2)) for k in shift}
    sigmas = {k: x / error[k] for k, x in shift.items()}
    return {"error": error, "shift_over_sigma": sigmas, "shift_over_statistical": sigmas}


def _baseline_weights(study: Study, settings: measure.Settings) -> dict[str, bool]:
    """Return which conditions the data vector was weighted by. Maps given since are others."""
    recorded = parse_config(study.base.data.config).sections
    return {
        name: condition.weight and (f"condition_{name}" in recorded or "clusters" not in recorded)
        for name, condition in settings.conditions.items()
    }


def _weights(weighted: dict[str, bool]) -> Json:
    return {f"condition_{name}.weight": "T" if on else "F" for name, on in weighted.items()}


def _other_maps(study: Study, usual: dict[str, bool]) -> Json:
    """Return the changes to the config that weight by each map alone, and by none."""
    choices = {
        f"weighted by {name} alone": {each: each == name for each in usual} for name in usual
    }
    choices["no systematics weights"] = dict.fromkeys(usual, False)
    changes = {name: _weights(each) for name, each in choices.items() if each != usual}
    if not usual:
        study.skipped["other systematics maps"] = (
            "The config has none. Add one with -p measure.condition_NAME.map=FILE."
        )
    return changes


def _regions(data: DataSet, settings: measure.Settings) -> dict[str, Region]:
    """Return the config's subregions or, with none, the survey's two halves in RA."""
    if settings.subregions or data.survey.patches is None:
        return settings.subregions
    west, east = halves(data.survey.patches).values()
    start, stop = settings.region.ra
    if (stop - start) % 360 == 0:
        start = stop = west.ra[0]
    dec, middle = settings.region.dec, east.ra[0]
    return {"west": Region((start, middle), dec), "east": Region((middle, stop), dec)}


def _region_changes(data: DataSet, settings: measure.Settings, name: str, region: Region) -> Json:
    """Measure one region, with patches of the usual size where that leaves enough of them."""
    shares = [each.relative_area for each in data.survey.abundances if each.region == name]
    share, patches = shares[0] if shares else 1.0, settings.jackknife.patches
    fewest = min(patches, PATCHES_PER_ROW * settings.n_rows)
    return {
        "region.ra": " ".join(map(str, region.ra)),
        "region.dec": " ".join(map(str, region.dec)),
        "region.area": share * settings.region.area if shares and settings.region.area else "",
        "region.area_error": share * settings.region.area_error if shares else "",
        "jackknife.patches": max(round(share * patches), fewest),
    }


def _overlap(a: Region, b: Region) -> bool:
    ra, dec = np.radians(np.mgrid[0.1234:360:0.25, -89.8766:90:0.25])
    return bool(np.any(a.contains(ra, dec) & b.contains(ra, dec)))


def tension(a: Json, b: Json, kind: str = "error") -> dict[str, float]:
    """Return the difference between two independent fits, in units of its error."""
    return {
        name: (best - b["best"][name]) / np.hypot(a[kind][name], b[kind][name])
        for name, best in a["best"].items()
    }


def _measure_again(study: Study, given: Json) -> tuple[Json, Json, Json, Json]:
    """Return the baseline, the other choices' shifts, the regions' fits and their tensions."""
    data, settings = study.base.data, fits.measurement(study)
    usual = _baseline_weights(study, settings)

    def measured(name: str, changes: Json, **arguments: Any) -> Json:
        return fits.measured_part(study, name, _weights(usual) | changes, **arguments)

    def change(fit: Json, start: Json) -> Json:
        return {"fit": fit} | fits.shift(start, fit, given)

    # Other patches leave w(theta) as it is, so this also shows whether the data vector is current.
    jackknife, fewer = {"covariance.method": "jackknife"}, None
    if "wtheta_like" in study.base.modules:
        with study.optional("fewer patches"):
            options, patches = study.weighted_by("jackknife"), settings.jackknife.patches
            count = round(FEWER_PATCHES * patches)
            label = f"jackknife of {count} patches, not {patches}"
            fewer = measured(label, jackknife | {"jackknife.patches": count}, options=options)
    is_current = bool(fewer and fewer.get("reproduces") and fits.stored_jackknife(study))
    baseline = given if is_current else measured("the same measurement again", {})
    others, found = {}, {}
    if max(map(abs, fits.shift(given, baseline, given)["shift_over_statistical"].values())) > 0.05:
        text = (
            "Measuring again does not give the pipeline's data vector: its files or settings have "
            "changed. Other measurements are compared with the new one."
        )
        study.notes.append(Finding(text, "caution"))
    for name, changes in _other_maps(study, usual).items():
        with study.optional(name):
            others[name] = change(measured(name, changes), baseline)
    if fewer:
        start, name = baseline, "jackknife covariance"
        with study.optional(name):
            if options != study.weighted_by():
                if is_current:
                    start = fits.fit_part(study, name, options=options)
                else:
                    start = measured(name, jackknife, options=options)
                others[name] = change(start, baseline)
            others[label] = change(fewer, start)
    regions = _regions(data, settings)
    for name, region in regions.items():
        with study.optional(f"region {name}"):
            changes = _region_changes(data, settings, name, region)
            found[name] = measured(f"region {name}", changes, total=True)
    tensions = {
        f"{a} - {b}": {
            "statistical": tension(found[a], found[b]),
            "total": tension(found[a], found[b], "total_error"),
        }
        for a, b in combinations(found, 2)
        if not _overlap(regions[a], regions[b])
    }
    return baseline, others, found, tensions


def _chi2(fit: Json) -> str:
    return f"{fit['chi2']:.1f} / {fit['dof']}"


def _region_items(study: Study, regions: Json, tensions: Json) -> list[Item]:
    labels = fits.labels(study.base)
    rows = [
        [
            f"{name} ({fit['clusters']:,} clusters)",
            *map(with_error, fit["best"].values(), fit["error"].values()),
            _chi2(fit),
        ]
        for name, fit in regions.items()
    ]
    rows += [
        [f"{pair}, over the {kind} errors", *(f"{signed(x, 1)}σ" for x in sigmas.values()), ""]
        for pair, kinds in tensions.items()
        for kind, sigmas in kinds.items()
    ]
    caption = (
        "Each region's best fit with its statistical error, and their tensions. The regions share "
        "their systematics, so the statistical errors are the test."
    )
    items: list[Item] = [Table("regions", caption, ["Region", *labels.values(), "χ² / dof"], rows)]
    items += [
        Finding(f"The regions {pair} differ by {abs(x):.1f}σ in {labels[name]}.", "caution")
        for pair, kinds in tensions.items()
        for name, x in kinds["statistical"].items()
        if abs(x) > TENSION_SIGMAS
    ]
    if others := [name for name in study.base.likelihoods if name not in CLUSTERING + CALIBRATIONS]:
        text = f"The regions may share the data of {', '.join(others)}, which hides tension."
        items.append(Finding(text, "caution"))
    return items if rows else []


def run(study: Study) -> Outcome:
    """Fit with other scale cuts and, where the catalogues are at hand, other measurements."""
    cuts = _scale_cuts(study)
    if fits.is_asked_for(study):
        fits.measurement(study)  # Its refusal is then an error, and not a part to skip.
    with study.optional("other maps, patches and regions"):
        fits.measurement(study)
    can_measure = not study.skipped
    given = fits.fit_part(study, "the data vector as it is", total=True)
    changes: Json = {}
    for name, cut in cuts.items():
        with study.optional(name):
            fit = study.part(name, (), cut)
            changes[name] = {"fit": fit} | fits.shift(given, fit, given)
            changes[name] |= nested_shift(changes[name]["shift"], given["error"], fit["error"])
    study.notes += [
        Finding(
            f"The fit {name} differs by {abs(x):.1f}σ in {fits.labels(study.base)[key]}.", "caution"
        )
        for name, change in changes.items()
        for key, x in change["shift_over_sigma"].items()
        if abs(x) > TENSION_SIGMAS
    ]
    baseline, others, regions, tensions = (
        _measure_again(study, given) if can_measure else (given, {}, {}, {})
    )
    changes |= others
    if not changes:
        raise InputError(f"Nothing can be varied. {' '.join(study.skipped.values())}")
    rows = [[name, *fits.shift_cells(x, given), _chi2(x["fit"])] for name, x in changes.items()]
    first = ["as it is", *map(with_error, given["best"].values(), given["total_error"].values())]
    drawn = changes | {
        f"region {name}": fits.shift(baseline, fit, given) | {"error": fit["error"]}
        for name, fit in regions.items()
    }
    caption = (
        "Bars show the shift that chance gives a scale cut, and each region's statistical error."
    )
    items: list[Item] = [
        *fits.edge_findings({name: change["fit"] for name, change in changes.items()} | regions),
        Table(
            "shifts",
            "The best fit, and its shift under other choices. For a scale cut, σ is the shift "
            "that chance gives; for the others, the total error.",
            ["Measurement", *fits.labels(study.base).values(), "χ² / dof"],
            [[*first, _chi2(given)], *rows],
        ),
        *_region_items(study, regions, tensions),
        fits.shifts_plot(study, drawn, given, caption),
    ]
    summary = {"baseline": given, "variations": changes, "regions": regions, "tensions": tensions}
    return summary, items
