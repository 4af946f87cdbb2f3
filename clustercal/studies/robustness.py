"""Does the result survive other choices in the measurement? Baxter et al. (2016), 7.5 and 7.6."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np

from clustercal import measure
from clustercal.catalogs.footprint import Region
from clustercal.config import parse_config
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.measure.core import halves
from clustercal.report.results import CALIBRATIONS
from clustercal.report.tables import Table, signed, with_error
from clustercal.statistics.base import statistic_class
from clustercal.studies import Json, MeasuringSettings, Outcome, Study, shift, shift_cells

Settings = MeasuringSettings

# The jackknife is repeated with this share of the patches.
FEWER_PATCHES = 0.9
# A region keeps at least so many for each value of w(theta), so that its covariance can be
# inverted.
PATCHES_PER_ROW = 3
# A larger difference between two fits earns a caution.
TENSION_SIGMAS = 3.0
_ERRORS = {"statistical": "error", "total": "total_error"}


def nested_shift(moved: Json, whole: Json, part: Json) -> Json:
    """Return the error and the significance of the shift from a fit to that of some of its rows.

    Notes
    -----
    The two fits share those rows, so the variances subtract (Gratton & Challinor 2020). Errors
    change a little with the point at which they are taken, so a tenth of one is the least.
    """
    error = {k: np.sqrt(max(part[k] ** 2 - whole[k] ** 2, (0.1 * whole[k]) ** 2)) for k in moved}
    sigmas = {k: x / error[k] for k, x in moved.items()}
    return {"error": error, "shift_over_sigma": sigmas, "shift_over_statistical": sigmas}


def _scale_cut(study: Study, name: str, cut: Callable[[], Json], given: Json) -> Json:
    """Fit without some scales, and say if the shift from the `given` fit is more than chance."""
    usual: Json = {"options": study.weighted_by()}
    fit = study.part(name, (), lambda: study.estimate(**usual | cut()))
    change = {"fit": fit} | shift(given, fit, given)
    change |= nested_shift(change["shift"], given["error"], fit["error"])
    _check_tension(study, f"The fit {name} differs", change["shift_over_sigma"])
    return change


def _check_tension(study: Study, what: str, sigmas: dict[str, float]) -> None:
    for name, sigma in sigmas.items():
        if abs(sigma) > TENSION_SIGMAS:
            study.caution(f"{what} by {abs(sigma):.1f}σ in {study.labels[name]}.")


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
    choices = {f"weighted by {name} alone": {x: x == name for x in usual} for name in usual}
    choices["no systematics weights"] = dict.fromkeys(usual, False)
    changes = {name: _weights(each) for name, each in choices.items() if each != usual}
    if not usual:
        cure = "Add one with -p measure.condition_NAME.map=FILE."
        study.skipped["other systematics maps"] = f"The config has none. {cure}"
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


def tension(a: Json, b: Json, kind: str) -> dict[str, float]:
    """Return the difference between two independent fits, in units of its error."""
    return {k: (x - b["best"][k]) / np.hypot(a[kind][k], b[kind][k]) for k, x in a["best"].items()}


def _measure_again(study: Study, given: Json) -> tuple[Json, Json, Json, Json]:
    """Return the baseline, the other choices' shifts, the regions' fits and their tensions."""
    data, settings = study.base.data, study.measurement()
    usual = _baseline_weights(study, settings)

    def measured(name: str, changes: Json, **arguments: Any) -> Json:
        return study.refit(name, _weights(usual) | changes, **arguments)

    def change(fit: Json, start: Json) -> Json:
        return {"fit": fit} | shift(start, fit, given)

    # Other patches leave w(theta) as it is, so this also shows whether the data vector is current.
    jackknife, fewer = {"covariance.method": "jackknife"}, None
    if "wtheta_like" in study.base.modules:
        with study.optional("fewer patches"):
            options, patches = study.weighted_by("jackknife"), settings.jackknife.patches
            count = round(FEWER_PATCHES * patches)
            label = f"jackknife of {count} patches, not {patches}"
            fewer = measured(label, jackknife | {"jackknife.patches": count}, options=options)
    is_current = bool(fewer and fewer.get("reproduces") and study.stored_jackknife)
    baseline = given if is_current else measured("the same measurement again", {})
    others, found = {}, {}
    if max(map(abs, shift(given, baseline, given)["shift_over_statistical"].values())) > 0.05:
        study.caution(
            "Measuring again does not give the pipeline's data vector: its files or settings have "
            "changed. Other measurements are compared with the new one."
        )
    for name, changes in _other_maps(study, usual).items():
        with study.optional(name):
            others[name] = change(measured(name, changes), baseline)
    if fewer:
        start, name = baseline, "jackknife covariance"
        with study.optional(name):
            if options != study.weighted_by():
                if is_current:
                    start = study.fit(name, options=options)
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
        f"{a} - {b}": {words: tension(found[a], found[b], kind) for words, kind in _ERRORS.items()}
        for a, b in combinations(found, 2)
        if not _overlap(regions[a], regions[b])
    }
    return baseline, others, found, tensions


def _chi2(fit: Json) -> str:
    return f"{fit['chi2']:.1f} / {fit['dof']}"


def _region_table(study: Study, regions: Json, tensions: Json) -> Table:
    rows = []
    for name, fit in regions.items():
        values = map(with_error, fit["best"].values(), fit["error"].values())
        rows.append([f"{name} ({fit['clusters']:,} clusters)", *values, _chi2(fit)])
    for pair, kinds in tensions.items():
        _check_tension(study, f"The regions {pair} differ", kinds["statistical"])
        for kind, sigmas in kinds.items():
            cells = [f"{signed(x, 1)}σ" for x in sigmas.values()]
            rows.append([f"{pair}, over the {kind} errors", *cells, ""])
    unshared = (study.require_pairs(), *CALIBRATIONS)
    shared = ", ".join(x for x in study.base.likelihoods if not x.endswith(unshared))
    if rows and shared:
        study.caution(f"The regions may share the data of {shared}, which hides tension.")
    caption = (
        "Each region's best fit with its statistical error, and their tensions. The regions share "
        "their systematics, so the statistical errors are the test."
    )
    return Table("regions", caption, ["Region", *study.labels.values(), "χ² / dof"], rows)


def run(study: Study) -> Outcome:
    """Fit with other scale cuts and, where the catalogues are at hand, other measurements."""
    cuts = statistic_class(study.require_pairs()).scale_cuts(study.base)
    if study.names_catalogues:
        study.measurement()  # Its refusal is then an error, and not a part to skip.
    with study.optional("other maps, patches and regions"):
        study.measurement()
    can_measure = not study.skipped
    given = study.fit("the data vector as it is", total=True)
    changes: Json = {}
    for scale, cut in cuts.items():
        with study.optional(name := f"without the {scale}"):
            changes[name] = _scale_cut(study, name, cut, given)
    baseline, others, regions, tensions = (
        _measure_again(study, given) if can_measure else (given, {}, {}, {})
    )
    changes |= others
    if not changes:
        raise InputError(f"Nothing can be varied. {' '.join(study.skipped.values())}")
    rows = [[name, *shift_cells(x, given), _chi2(x["fit"])] for name, x in changes.items()]
    first = ["as it is", *map(with_error, given["best"].values(), given["total_error"].values())]
    drawn = changes | {
        f"region {name}": shift(baseline, fit, given) | {"error": fit["error"]}
        for name, fit in regions.items()
    }
    study.check_edges({name: change["fit"] for name, change in changes.items()} | regions)
    caption = (
        "The best fit, and its shift under other choices. For a scale cut, σ is the shift that "
        "chance gives; for the others, the total error."
    )
    header = ["Measurement", *study.labels.values(), "χ² / dof"]
    table = Table("shifts", caption, header, [[*first, _chi2(given)], *rows])
    bars = "Bars show the shift that chance gives a scale cut, and each region's statistical error."
    plot = study.shifts_plot(drawn, given, bars)
    summary = {"baseline": given, "variations": changes, "regions": regions, "tensions": tensions}
    return summary, [table, _region_table(study, regions, tensions), plot]
