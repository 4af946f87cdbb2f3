"""The few lines that a measurement prints."""

import numpy as np

from clustercal.arrays import ARCMIN, SQUARE_DEGREE
from clustercal.data import Correlations, DataSet, whole_slices
from clustercal.data.dataset import BLIND_NOTICE, shown_count


def summary(data: DataSet) -> str:
    """Describe what was dropped, the samples, the diagnostics and the vector.

    For blind data it is the same whatever the phrase.
    """
    survey = data.survey
    lines = [BLIND_NOTICE] * data.blind
    lines += survey.columns
    lines += [f"Dropped: {lost.count:,} {lost.reason}" for lost in survey.dropped]
    lines.append("sample     redshift      richness    clusters   sigma_z")
    for sample in data.samples:
        z, richness = (f"{low:g}-{high:g}" for low, high in (sample.z_range, sample.richness_range))
        sigma, count = sample.mean_sigma_z, shown_count(data, sample)
        lines.append(f"{sample.name:<10} {z:<13} {richness:<10} {count:>9} {sigma:>9.4f}")
    lines.append(f"Pivot: {data.proxy.name} {data.proxy.pivot:g} and z = {data.proxy.pivot_z:g}")
    if survey.area is not None:
        area, error = survey.area / SQUARE_DEGREE, survey.area_error / SQUARE_DEGREE
        lines.append(f"Effective area: {area:,.1f} +- {error:.1f} square degrees")
    if survey.completeness:
        lines.append("The model of counts is corrected by [region] completeness_file")
    if cells := data.cells:
        size = cells.width**2 / SQUARE_DEGREE
        lines.append(f"Counts in {len(cells.pixel):,} cells of {size:.3g} square degrees")
    lines += [
        f"Condition {t.name}: slope {t.slope:.3g} +- {t.slope_error:.2g}; chi2 {t.chi2_before:.1f} "
        f"before and {t.chi2_after:.1f} after weighting, for {t.dof} degrees of freedom"
        + " (not weighted)"
        * (not t.weighted)
        for t in survey.trends
    ]
    if sz := survey.sz_delta:
        lines.append(f"SZ sample: {sz.count} clusters, <Delta> = {sz.mean:.4f} +- {sz.error:.4f}")
    if profiles := data.profiles:
        lines.append(f"{len(profiles.stack)} values of DeltaSigma in {len(profiles.stacks)} stacks")
        lines += profiles.notes
    if (rows := data.wtheta) is None:
        return "\n".join(lines)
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
    return "\n".join([*lines, *between, vector, *_along_the_line_of_sight(data), *_galaxies(data)])


def _between_slices(data: DataSet, rows: Correlations | None) -> list[str]:
    if rows is None:
        return []
    merged, _ = whole_slices(data.samples, rows)
    return [
        f"Slices {merged.first[k] + 1} x {merged.second[k] + 1}, "
        f"{merged.theta_min[k] / ARCMIN:.0f}'-{merged.theta_max[k] / ARCMIN:.0f}': "
        f"w = {merged.w[k]:.3f} +- {merged.error[k]:.3f}"
        for k in range(len(merged.w))
    ]


def _galaxies(data: DataSet) -> list[str]:
    if not data.galaxies:
        return []
    counts = ", ".join(f"{each.count:,} in slice {each.slice_index + 1}" for each in data.galaxies)
    statistics = {
        "w(theta)": data.galaxy_wtheta,
        "xi(R, pi)": data.line_of_sight and data.line_of_sight.rows,
    }
    values = (
        f"{np.count_nonzero(data.galaxy_ends(rows))} values of {name}"
        for name, rows in statistics.items()
        if rows
    )
    return [
        f"Galaxies: {counts}, over {data.galaxies[0].overlap:.0%} of the clusters' sky; "
        f"they are in {' and '.join(values)}"
    ]


def _along_the_line_of_sight(data: DataSet) -> list[str]:
    if (measured := data.line_of_sight) is None:
        return []
    errors = measured.redshifts
    counts = None if data.blind else [each.count for each in data.samples]
    share = np.average(errors.spec_fraction, weights=counts)
    lines = [f"{len(measured.rows.xi)} values of xi(R, pi); {share:.0%} of clusters have spectra"]
    if errors.spectra:
        number = "the" if data.blind else f"{errors.spectra:,}"
        lines.append(
            f"Photo-z errors, from {number} spectra: {errors.scale:.2f} times those "
            f"stated, with {errors.tail_fraction:.0%} in a tail; mean offset {errors.offset:+.4f}"
        )
    return lines
