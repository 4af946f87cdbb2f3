"""The data vector: all that measurement hands to theory."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import ndtr

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.data.cells import Cells
from clustercal.data.survey import Survey


@dataclass(frozen=True)
class Nodes:
    """A quadrature rule that stands for a sample's clusters in Eqs. 11, 25 and 38.

    For any smooth f, the weighted mean over clusters of f(richness, z) is ``weight @ f`` at the
    nodes, and that of Delta f(richness, z) is ``delta @ f``. Single weights may be negative.
    """

    richness: FloatArray
    z: FloatArray
    weight: FloatArray
    delta: FloatArray


@dataclass(frozen=True)
class Window:
    """A sample's redshift distribution: top-hats in observed z, each with its photo-z scatter."""

    z_low: FloatArray
    z_high: FloatArray
    sigma: FloatArray
    weight: FloatArray

    def support(self, scatter_scale: float = 1.0) -> tuple[float, float]:
        """Return the range of true redshift outside which the window is negligible."""
        reach, used = 5 * scatter_scale * self.sigma, self.weight != 0
        low, high = (self.z_low - reach)[used].min(), (self.z_high + reach)[used].max()
        return max(float(low), 0.0), float(high)

    def cumulative(self, z: FloatArray, scatter_scale: float = 1.0) -> FloatArray:
        """Return the fraction of clusters whose true redshift lies between 0 and each `z`.

        `scatter_scale` multiplies the photo-z errors; 0 takes observed redshifts as true.
        """
        sigma = np.maximum(scatter_scale * self.sigma, 1e-9)

        def smoothed_ramp(offset: FloatArray) -> FloatArray:
            x = offset / sigma
            return sigma * (x * ndtr(x) + np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi))

        z = np.append(0.0, z)[:, np.newaxis]
        ramps = smoothed_ramp(z - self.z_low) - smoothed_ramp(z - self.z_high)
        below = ramps @ (self.weight / (self.z_high - self.z_low))
        return (below[1:] - below[0]) / (self.weight.sum() - below[0])


@dataclass(frozen=True)
class Sample:
    """The clusters of one redshift slice and one richness bin. Bins count from 0.

    Where samples are also split by a column, such as Delta, `split_index` and `split_range` give
    that bin. `mean_weight` is the mean of the clusters' weights.
    """

    slice_index: int
    richness_index: int
    z_range: tuple[float, float]
    richness_range: tuple[float, float]
    count: int
    nodes: Nodes
    window: Window
    split_index: int | None = None
    split_range: tuple[float, float] = (-np.inf, np.inf)
    mean_weight: float = 1.0

    @property
    def name(self) -> str:
        """The name that users type, ``z1_r2`` or ``z1_r2_s1``; its free bias is ``b_z1_r2``."""
        split = "" if self.split_index is None else f"_s{self.split_index + 1}"
        return f"z{self.slice_index + 1}_r{self.richness_index + 1}{split}"

    @property
    def mean_z(self) -> float:
        """The clusters' mean observed redshift."""
        return float(self.nodes.weight @ self.nodes.z)

    @property
    def mean_sigma_z(self) -> float:
        """Their mean photo-z error."""
        return float(np.average(self.window.sigma, weights=self.window.weight))


@dataclass(frozen=True)
class Correlations:
    """Rows of w(theta) with their covariance.

    `first` and `second` index the samples, from 0; angles are radians. `patches` is the number of
    jackknife patches behind the covariance, or 0 if the covariance has no sampling noise.
    `analytic` is a second, smooth covariance beside a jackknife, NaN in rows where it fails.
    """

    first: IntArray
    second: IntArray
    angle_bin: IntArray
    theta_min: FloatArray
    theta_max: FloatArray
    w: FloatArray
    pairs: FloatArray
    covariance: FloatArray
    covariance_method: str
    patches: int
    analytic: FloatArray | None = None

    @property
    def theta(self) -> FloatArray:
        """The geometric centre of each row's angular bin."""
        return np.sqrt(self.theta_min * self.theta_max)

    @property
    def error(self) -> FloatArray:
        """The standard deviation of each row."""
        return np.sqrt(np.diag(self.covariance))

    def select(self, keep: BoolArray) -> "Correlations":
        """Return the rows where `keep` is true."""
        return replace(
            self,
            first=self.first[keep],
            second=self.second[keep],
            angle_bin=self.angle_bin[keep],
            theta_min=self.theta_min[keep],
            theta_max=self.theta_max[keep],
            w=self.w[keep],
            pairs=self.pairs[keep],
            covariance=self.covariance[np.ix_(keep, keep)],
            analytic=None if self.analytic is None else self.analytic[np.ix_(keep, keep)],
        )

    def for_fitting(self) -> "Correlations":
        """Return these rows with the analytic covariance, if there is one that holds for them all.

        A row that is high by chance gets a larger jackknife error, so a fit that is weighted by
        its own jackknife comes out low.
        """
        if self.analytic is None or np.isnan(self.analytic).any():
            return self
        return replace(
            self, covariance=self.analytic, covariance_method="analytic", patches=0, analytic=None
        )


@dataclass(frozen=True)
class DataSet:
    """Everything that a fit needs, and no catalogue rows.

    `config` is the text of the settings that made it, and `origin` one line that says where the
    numbers come from. `truth` holds a mock's parameters, keyed ``section--name``.

    `cross_slices` holds correlations between redshift slices that are not fitted, and
    `cross_covariance` the covariance of the rows of `wtheta` (first axis) with those.
    """

    samples: tuple[Sample, ...]
    wtheta: Correlations
    config: str = ""
    origin: str = ""
    truth: dict[str, float] = field(default_factory=dict)
    cross_slices: Correlations | None = None
    cross_covariance: FloatArray | None = None
    cells: Cells | None = None
    survey: Survey = field(default_factory=Survey)
