"""The unbinned likelihood of each cluster's observable and redshift."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import FloatArray
from clustercal.data import DataSet
from clustercal.selection.binning import redshift_basis
from clustercal.statistics.counts import Unbinned

_STEPS = 200  # in redshift, for the integral over a cluster's unknown one
_CELLS = 24  # A simulation divides each bin into so many cells, in redshift and in the observable.


class UnbinnedCounts:
    """Evaluates the Poisson point process that `Clusters.abundance` describes."""

    def __init__(self, data: DataSet) -> None:
        self.data, self.rows = data, data.require("unbinned")
        rows, known = self.rows, np.isfinite(self.rows.z)
        self.size = rows.ln_richness_grid.size * rows.z_grid.size + 1
        # ln n is linear in its values on the grid, so the sum over clusters is a weight on each.
        in_z, in_richness = self._bases(rows.z[known], rows.richness[known])
        self.on_grid = (in_z.T * rows.weight[known] @ in_richness).ravel()

        edges = np.linspace(*rows.z_grid[[0, -1]], _STEPS + 1)
        z = (edges[1:] + edges[:-1]) / 2
        self.lacking_bases = self._bases(z, rows.richness[~known])
        self.lacking_sky = self._sky(z, rows.richness[~known]) * (edges[1] - edges[0])
        self.lacking_weight = rows.weight[~known]

    def _bases(self, z: FloatArray, richness: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the splines' weights on each axis of the grid, indexed [value, node]."""
        grid = self.rows.ln_richness_grid
        in_richness = scipy.interpolate.CubicSpline(grid, np.eye(len(grid)))(np.log(richness))
        return redshift_basis(self.rows.z_grid, z), in_richness

    def _sky(self, z: FloatArray, richness: FloatArray) -> FloatArray:
        """Return the steradians over which a cluster would be found, indexed [z, richness]."""
        survey, samples = self.data.survey, self.data.samples
        starts = np.unique([each.z_range[0] for each in samples])
        area = survey.areas(len(starts))[np.searchsorted(starts[1:], z, side="right")]
        area = survey.area_curve.at(z) if survey.area_curve else area
        found = survey.found.at(richness, z) if survey.found else np.ones((len(richness), 1))
        return (found.reshape(len(richness), found.shape[-1]) * area).T

    def _density(self, abundance: FloatArray, in_z: FloatArray, in_x: FloatArray) -> FloatArray:
        """Return n at each redshift with each observable, given their `_bases`."""
        table = abundance[..., 1:].reshape(*abundance.shape[:-1], in_z.shape[1], in_x.shape[1])
        return np.exp(in_z @ (table @ in_x.T))

    def ln_like(self, abundance: FloatArray) -> FloatArray:
        """Return the sum over the clusters of ln n, less the number expected.

        Notes
        -----
        n is dN / (dz d ln(observable)). The area and the chance of being found are constant
        factors, and are left out. For a cluster with no redshift, n is integrated over the slices.
        """
        ln_like = abundance[..., 1:] @ self.on_grid - abundance[..., 0]
        if not len(self.lacking_weight):
            return ln_like
        number = np.sum(self._density(abundance, *self.lacking_bases) * self.lacking_sky, axis=-2)
        return ln_like + np.log(number + 1e-300) @ self.lacking_weight

    def simulate(
        self, abundance: FloatArray, counts: FloatArray, rng: np.random.Generator | None
    ) -> Unbinned:
        """Return the samples' `counts` of clusters: drawn, or as weights on a fine grid."""
        rows, parts = self.rows, []
        samples = {(x.z_range, x.richness_range): k for k, x in enumerate(self.data.samples)}
        reach = np.exp(rows.ln_richness_grid[[0, -1]])
        slices = sorted({each.z_range for each in self.data.samples})
        for z_range in slices:
            for richness_range in pairwise(rows.richness_edges):
                ends = np.array([z_range, np.log(np.clip(richness_range, *reach))])
                step = np.diff(ends) / _CELLS
                z, x = ends[:, :1] + step * np.arange(0.5, _CELLS)
                mean = self._density(abundance, *self._bases(z, np.exp(x))) * step.prod()
                mean = (mean * self._sky(z, np.exp(x))).ravel()
                cells = np.array(np.meshgrid(z, x, indexing="ij")).reshape(2, -1)
                if (index := samples.get((z_range, richness_range))) is None:
                    count, each = rng.poisson(mean.sum()) if rng else mean.sum(), 1.0
                else:
                    count, each = counts[index], self.data.samples[index].mean_weight
                if count and rng:
                    drawn = rng.choice(cells, round(count), p=mean / mean.sum(), axis=1)
                    drawn += step * rng.uniform(-0.5, 0.5, drawn.shape)
                    parts.append([*drawn, np.full(round(count), each)])
                elif count:
                    parts.append([*cells, mean / mean.sum() * count * each])
        z, x, weight = np.hstack(parts)
        return replace(rows, richness=np.exp(x), z=z, weight=weight)
