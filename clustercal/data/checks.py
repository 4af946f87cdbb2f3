"""What must hold of a data vector before it is written or fitted."""

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.data.cells import Cells
from clustercal.data.contents import Correlations, DataSet, Sample
from clustercal.errors import InputError

_CURE = "Make the file again with `clustercal measure`."


def check_datavector(data: DataSet, where: str) -> None:
    """Refuse a data vector that would give a fit no meaning. `where` starts the message."""
    for sample in data.samples:
        _check_sample(sample, where)
    _check_rows(data.wtheta, len(data.samples), f"{where}, wtheta")
    if not is_positive_definite(data.wtheta.covariance):
        raise InputError(
            f"{where}: the covariance is not symmetric and positive definite. "
            "Measure again with more jackknife patches, or with fewer or wider bins."
        )
    if (analytic := data.wtheta.analytic) is not None:
        holds = ~np.isnan(np.diag(analytic))
        fits_rows = analytic.shape == data.wtheta.covariance.shape and holds.any()
        if not (fits_rows and is_positive_definite(analytic[np.ix_(holds, holds)])):
            raise InputError(f"{where}: the analytic covariance is damaged. {_CURE}")
    if data.cross_slices is not None:
        _check_rows(data.cross_slices, len(data.samples), f"{where}, cross-slice rows")
    if data.cells is not None and not _sound_cells(data.cells, data.samples):
        raise InputError(f"{where}: the counts in cells are damaged or of other samples. {_CURE}")


def is_positive_definite(covariance: FloatArray) -> bool:
    """Say whether a matrix is symmetric and can be inverted as a covariance, whatever its scale."""
    variance = np.diag(covariance)
    if not np.all(variance > 0):
        return False
    correlation = covariance / np.sqrt(np.outer(variance, variance))
    symmetric = np.allclose(correlation, correlation.T, rtol=0, atol=1e-8)
    return bool(symmetric and np.linalg.eigvalsh(correlation)[0] > 1e-12)


def _check_rows(rows: Correlations, n_samples: int, where: str) -> None:
    n = len(rows.w)
    if n == 0 or rows.covariance.shape != (n, n):
        raise InputError(
            f"{where}: {n} rows but a covariance of shape {rows.covariance.shape}. {_CURE}"
        )
    bins = np.sort([rows.first, rows.second], axis=0)
    _, first_seen = np.unique(np.vstack([bins, rows.theta_min]), axis=1, return_index=True)
    faults = {
        "w is not finite": ~np.isfinite(rows.w),
        "the covariance is not finite": ~np.isfinite(rows.covariance).all(axis=1),
        f"a sample is not among 1 to {n_samples}": (bins[0] < 0) | (bins[1] >= n_samples),
        "the angles are not a range within 0 to 180 degrees": ~(
            (rows.theta_min > 0) & (rows.theta_min < rows.theta_max) & (rows.theta_max < 3.1416)
        ),
        "an earlier row is repeated": ~np.isin(np.arange(n), first_seen),
    }
    for fault, bad in faults.items():
        if bad.any():
            raise InputError(f"{where}: {fault} in row {np.argmax(bad) + 1}. {_CURE}")


def _sound_cells(cells: Cells, samples: tuple[Sample, ...]) -> bool:
    n_cells, n_slices = len(cells.pixel), samples[-1].slice_index + 1
    amounts = (cells.counts, cells.share, cells.separations, cells.noise, cells.redundancy - 1)
    return bool(
        cells.counts.shape == cells.share.shape == (n_cells, len(samples))
        and cells.kind.shape == (n_cells, n_slices)
        and cells.kind.max() < cells.noise.shape[1]
        and all(np.all((each >= 0) & (each < np.inf)) for each in amounts)
    )


def _check_sample(sample: Sample, where: str) -> None:
    nodes, window = sample.nodes, sample.window
    sound = (
        all(np.isfinite(array).all() for array in (*vars(nodes).values(), *vars(window).values()))
        and abs(nodes.weight.sum() - 1) < 1e-6
        and np.all(nodes.richness > 0)
        and np.all((window.z_low < window.z_high) & (window.sigma >= 0) & (window.weight >= 0))
        and window.weight.sum() > 0
    )
    if not sound:
        raise InputError(f"{where}: the nodes or window of {sample.name} are damaged. {_CURE}")
