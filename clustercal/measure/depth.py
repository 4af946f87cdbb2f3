"""Correct xi(R, pi) for a depth that varies over the sky, where the randoms do not follow it.

Where a survey is deeper it has more faint clusters, at every redshift. That turns 1 + xi into
(1 + m) (1 + xi) at all pi alike, with another m for each two samples. Distant pairs show m alone.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import FloatArray, IntArray
from clustercal.data import Sample
from clustercal.data.samples import fiducial_distance, fiducial_slope
from clustercal.statistics.xi_rp_pi import DISTANT, LineOfSight

_SIGNIFICANT = 1e-4
_FEWEST_PAIRS = 20
# Differences in m that the longest modes and the selection's wings can make by themselves.
_FLOOR = 0.03
# A common m beyond this is more than a fit's own mask term allows for.
_LARGE = 0.25
# Depth changes slowly with redshift, and in more bands than this sample variance exceeds the floor.
_MOST_BANDS = 3


def _pools(samples: Sequence[Sample]) -> IntArray:
    """Return a label that the samples of one richness bin and one band of redshift share.

    Bands are runs of slices with about equal counts, deep enough to hold distant pairs. So neither
    the test nor the correction depends on how finely the user slices.
    """
    slices = np.array([each.slice_index for each in samples])
    counts = np.bincount(slices, [each.count for each in samples])
    depth = np.ptp(fiducial_distance(np.array([each.z_range for each in samples])))
    n_bands = np.clip(depth // DISTANT, 1, _MOST_BANDS)
    band = (n_bands * (np.cumsum(counts) - counts / 2) / counts.sum()).astype(int)
    in_slice = np.arange(len(samples)) - np.searchsorted(slices, slices)
    return band[slices] * len(samples) + in_slice


def _uneven(found: FloatArray, pairs: FloatArray) -> tuple[FloatArray, float] | None:
    """Return the m that are `found` from so many `pairs`, less their noise, and their scatter.

    Notes
    -----
    The scatter is that of DerSimonian & Laird (1986), and noisy values are drawn towards the mean
    by it. Where one small m would serve all samples, there is nothing to return.
    """
    if not (tested := pairs > _FEWEST_PAIRS).any():
        return None
    noise = max(1 + np.average(found, weights=pairs), 1) / pairs + _FLOOR**2
    weight = tested / noise
    mean, total = np.average(found, weights=weight), weight.sum()
    chi2, dof = weight @ (found - mean) ** 2, tested.sum() - 1
    if not (mean > max(_LARGE, 4 / total**0.5) or (dof and chdtrc(dof, chi2) < _SIGNIFICANT)):
        return None
    excess = (chi2 - dof) / (total - weight @ weight / total) if dof else 0.0
    variance = max(excess, 1 / total, _FLOOR**2)
    return mean + (found - mean) * variance / (variance + noise), float(np.sqrt(variance))


def without_uneven_depth(
    measured: LineOfSight | None, samples: Sequence[Sample]
) -> tuple[LineOfSight | None, list[str]]:
    """Divide each two samples' 1 + xi by 1 + m, if m is large or plainly differs; give a note.

    Fits marginalise over what is left, so they do not rest on these estimates. Rows with
    galaxies are left alone.
    """
    if measured is None:
        return None, []
    rows, own = measured.rows, measured.galaxy_ends == 0
    blur = np.array([each.mean_sigma_z * fiducial_slope(np.array(each.mean_z)) for each in samples])
    ends = own * np.array([rows.first, rows.second])
    reach = np.clip(3 * np.hypot(*blur[ends]), DISTANT / 2, DISTANT)
    weight = own * (rows.pi_min > reach) / rows.shot_variance
    pair = np.unique(np.sort(_pools(samples)[ends].T), axis=0, return_inverse=True)[1]
    pairs = np.bincount(pair, weight).astype(np.float64) + 1e-10
    if (uneven := _uneven(np.bincount(pair, weight * rows.xi) / pairs, pairs)) is None:
        return measured, []
    m, scatter = uneven
    factor = 1 + own * np.maximum(m, -0.5)[pair]
    rows = replace(rows, xi=(1 + rows.xi) / factor - 1, shot_variance=rows.shot_variance / factor)
    realisations = measured.realisations
    corrected = replace(
        measured,
        rows=rows,
        jackknife_error=measured.jackknife_error / factor,
        realisations=None if realisations is None else (1 + realisations) / factor - 1,
        uneven_depth=round(scatter, 2),
    )
    note = (
        f"Distant clusters correlate by {m.min():.2f} to {m.max():.2f}, by sample: the survey's "
        "depth varies, and the randoms do not follow it. xi(R, pi) is corrected for that, at a "
        "cost in precision; w(theta) and counts in cells are not. Randoms that do would be better."
    )
    return corrected, [note]
