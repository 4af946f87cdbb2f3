"""Correct xi(R, pi) for a depth that varies over the sky, where the randoms do not follow it.

Where a survey is deeper it has more faint clusters, at every redshift. That turns 1 + xi into
(1 + m) (1 + xi) at all pi alike, with another m for each two samples. Distant pairs show m alone.
"""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from clustercal.data.line_of_sight import DISTANT, LineOfSight

_SIGNIFICANT = 1e-4
_FEWEST_PAIRS = 20
# Differences in m that the longest modes and the selection's wings can make by themselves.
_FLOOR = 0.02


def without_uneven_depth(measured: LineOfSight | None) -> tuple[LineOfSight | None, list[str]]:
    """Divide each two samples' 1 + xi by 1 + m, if their m plainly differ; and give a note.

    Notes
    -----
    The scatter of m is that of DerSimonian & Laird (1986), and noisy values are drawn towards the
    mean by it. Fits marginalise over what is left, so they do not rest on these estimates.
    """
    if measured is None or not (far := measured.rows.pi_min > DISTANT).any():
        return measured, []
    rows = measured.rows
    pair = np.unique(np.c_[rows.first, rows.second], axis=0, return_inverse=True)[1]
    expected = np.bincount(pair, far / rows.shot_variance) + 1e-10
    found = np.bincount(pair, far * rows.xi / rows.shot_variance) / expected
    if (dof := np.sum(tested := expected > _FEWEST_PAIRS) - 1) < 1:
        return measured, []
    noise = max(1 + np.average(found, weights=expected), 1) / expected + _FLOOR**2
    weight = tested / noise
    mean = np.average(found, weights=weight)
    chi2 = weight @ (found - mean) ** 2
    if chdtrc(dof, chi2) > _SIGNIFICANT:
        return measured, []
    variance = (chi2 - dof) / (weight.sum() - weight @ weight / weight.sum())
    m = mean + (found - mean) * variance / (variance + noise)
    factor = 1 + np.maximum(m, -0.5)[pair]
    rows = replace(rows, xi=(1 + rows.xi) / factor - 1, shot_variance=rows.shot_variance / factor)
    realisations = measured.realisations
    corrected = replace(
        measured,
        rows=rows,
        jackknife_error=measured.jackknife_error / factor,
        realisations=None if realisations is None else (1 + realisations) / factor - 1,
        uneven_depth=round(float(np.sqrt(variance)), 2),
    )
    note = (
        f"Distant clusters correlate by {m.min():.2f} to {m.max():.2f}, by sample: the survey's "
        "depth varies, and the randoms do not follow it. xi(R, pi) is corrected for that, at a "
        "cost in precision; w(theta) and counts in cells are not. Randoms that do would be better."
    )
    return corrected, [note]
