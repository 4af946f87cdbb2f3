"""A forecast for w(theta) as plain data for JSON, and as a table to read."""

from typing import Any

import numpy as np

from clustercal.arrays import ARCMIN, SQUARE_DEGREE, FloatArray
from clustercal.data.proxy import PIVOT_RICHNESS, PIVOT_Z
from clustercal.forecast.calibration import Calibration
from clustercal.forecast.summary import disagrees, page, table_lines

# Beyond this error in ln M, the bias is far from linear in it.
_LARGEST_LINEAR_ERROR = 0.5
_COLUMNS = {
    "fiducial": ("fiducial", ".3f"),
    "errors_statistical": ("stat.", "#.3g"),
    "errors_total": ("total", "#.3g"),
    "shift": ("linear", "+.3f"),
    "direct_shift": ("direct fit", "+.3f"),
    "shift_over_sigma": ("linear", "+.2f"),
}


def summarise(result: Calibration) -> dict[str, Any]:
    """Return all of a forecast as lists, dictionaries and numbers."""
    survey, clusters, rows, direct = result.survey, result.clusters, result.rows, result.direct

    def keyed(values: FloatArray) -> dict[str, float]:
        return dict(zip([*result.free, "mean_ln_m"], (values + 0.0).tolist(), strict=True))

    trusted = direct is not None and not disagrees(direct, result.shift, result.statistical).any()
    warnings = []
    if not trusted:
        found = "finds no minimum" if direct is None else "disagrees"
        warnings.append(f"The linear shift cannot be trusted: the direct fit {found}.")
    if result.statistical[-1] > _LARGEST_LINEAR_ERROR:
        warnings.append("The errors are rough: this survey hardly detects its clustering.")
    return {
        "probe": "wtheta",
        "name": survey.name,
        "area": round(survey.area / SQUARE_DEGREE, 6),
        "r": survey.r,
        "total_counts": float(clusters.counts.sum()),
        "signal_to_noise": result.signal_to_noise,
        "fiducial": keyed(result.truth),
        "errors_statistical": keyed(result.statistical),
        "errors_total": keyed(result.total),
        "shift": keyed(result.shift),
        "direct_shift": None if direct is None else keyed(direct),
        "shift_over_sigma": keyed(result.shift / result.statistical),
        "shift_trusted": bool(trusted),
        "warnings": warnings,
        "samples": {
            "name": [sample.name for sample in clusters.samples],
            "counts": clusters.counts.tolist(),
            "bias": (clusters.bias * clusters.boost).tolist(),
            "bias_no_assembly_bias": clusters.bias.tolist(),
        },
        "wtheta": {
            "first": (rows.first + 1).tolist(),
            "second": (rows.second + 1).tolist(),
            "theta_min": (rows.theta_min / ARCMIN).tolist(),
            "theta_max": (rows.theta_max / ARCMIN).tolist(),
            "w": rows.w.tolist(),
            "error": rows.error.tolist(),
        },
    }


def format_table(summary: dict[str, Any]) -> str:
    """Return the text that `clustercal forecast --wtheta` prints."""
    samples = summary["samples"]
    change = np.divide(samples["bias"], samples["bias_no_assembly_bias"]) - 1
    lines = [
        f"{summary['name']}: {summary['total_counts']:,.0f} clusters in {summary['area']:g} square "
        f"degrees; {len(summary['wtheta']['w'])} values of w(theta), signal to noise "
        f"{summary['signal_to_noise']:.1f}",
        "",
        f"{'':29}{'error':^22}{'shift':^22}{'/ stat.':>11}",
        *table_lines(summary, _COLUMNS),
    ]
    notes = [
        f"ln <M200m / Msun> is ln_a at richness {PIVOT_RICHNESS:g} and z = {PIVOT_Z:g}, and "
        "mean_ln_m on average over the clusters. A slope with only one bin is held fixed.",
        "The total error adds that of the halo bias. Cosmology and scatter are fixed; [priors] "
        "applies to counts alone.",
        f"With r = {summary['r']:g}, assembly bias changes the samples' bias by "
        f"{change.min():+.1%} to {change.max():+.1%}. The shift is what a fit that ignores it "
        "finds, minus the truth.",
    ]
    return page(lines, notes, summary["warnings"])
