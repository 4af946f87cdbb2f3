"""CosmoSIS module: the likelihood of the measured w(theta) (Baxter et al. 2016, section 5.4)."""

import logging
from dataclasses import dataclass, field, make_dataclass
from typing import Literal

import numpy as np
from cosmosis import DataBlock

from clustercal.arrays import ARCMIN, BoolArray, is_positive_definite
from clustercal.data import Correlations, DataSet
from clustercal.errors import InputError
from clustercal.host.block import read_vector
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage
from clustercal.inference.likelihood import build_likelihood, of_pair, within_angles
from clustercal.inference.mask import require_sound_mask
from clustercal.parts import option
from clustercal.statistics.pair_sum import BEYOND_LINEAR
from clustercal.statistics.wtheta.prediction import served_rows


@dataclass(frozen=True)
class WthetaOptions:
    """The section [wtheta_like]."""

    covariance: Literal["analytic", "jackknife"] | None = option(
        None, "analytic (the default) or jackknife"
    )
    correction: Literal["hartlap", "sellentin", "percival", "none"] | None = option(
        None,
        "For the jackknife's noise: hartlap (the default), sellentin, percival or none. Setting it "
        "selects the jackknife",
    )
    theta_min: tuple[float, ...] = option(
        (), "In arcmin; one value, or one per slice. Unset, it is 5 physical Mpc/h"
    )
    theta_max: tuple[float, ...] = option((np.inf,), "In arcmin; one value, or one per slice")
    cut_pairs: str = option("", "Pairs of samples to leave out, such as 1,1 1,2")


def _pairs(rows: Correlations) -> list[tuple[int, int]]:
    """Return the measured pairs of samples, counted from 1, in both orders."""
    measured = set(zip((rows.first + 1).tolist(), (rows.second + 1).tolist(), strict=True))
    return sorted(measured | {pair[::-1] for pair in measured})


def kept_rows(options: WthetaOptions, data: DataSet, rows: Correlations) -> BoolArray:
    """Return the rows within the user's cuts that the model and the covariance serve."""
    slices = np.array([sample.slice_index for sample in data.samples])
    n_slices = slices.max() + 1
    if not {len(options.theta_min), len(options.theta_max)} <= {0, 1, n_slices}:
        raise InputError(
            f"[wtheta_like] theta_min and theta_max take one number, or one for each of the "
            f"{n_slices} slices."
        )
    low, high = (
        np.resize(each, n_slices)[slices[rows.first]]
        for each in (options.theta_min or (0.0,), options.theta_max)
    )
    keep = within_angles(rows, low * ARCMIN, high * ARCMIN)
    asked = np.full(len(keep), bool(options.theta_min))

    pairs = {f"{a},{b}": of_pair(rows, a - 1, b - 1) for a, b in _pairs(rows)}
    for pair, its_rows in pairs.items():
        if limits := getattr(options, f"angle_range_{pair.replace(',', '_')}"):
            keep &= ~its_rows | within_angles(rows, limits[0] * ARCMIN, limits[1] * ARCMIN)
            asked |= its_rows
    for pair in options.cut_pairs.split():
        if pair not in pairs:
            raise InputError(
                f"[wtheta_like] cut_pairs names {pair}, which is not a pair of the data "
                f"vector. Choose from: {' '.join(f'{a},{b}' for a, b in _pairs(rows) if a <= b)}."
            )
        keep &= ~pairs[pair]
    if not keep.any():
        raise InputError(
            f"The cuts in [wtheta_like] leave no data. The bins span "
            f"{rows.theta_min.min() / ARCMIN:g} to {rows.theta_max.max() / ARCMIN:g} arcmin, and "
            "a bin is kept only if it lies wholly within the cuts."
        )
    return served_rows(data.samples, rows, keep, asked)


def with_chosen_covariance(options: WthetaOptions, rows: Correlations) -> Correlations:
    """Return the rows with the covariance to fit by. A correction implies the jackknife."""
    estimated = rows.patches or (rows.jackknife and options.correction)
    choice = options.covariance or ("jackknife" if estimated else "analytic")
    chosen = rows if choice == "analytic" else rows.with_jackknife()
    if bool(chosen.patches) != (choice == "jackknife"):
        raise InputError(
            f"[wtheta_like] covariance = {choice}, but the data vector has no such "
            "covariance. Remove that line, or measure again."
        )
    if options.covariance == "analytic" and options.correction not in (None, "none"):
        raise InputError(
            "[wtheta_like] correction is for the jackknife, and does nothing with "
            "covariance = analytic. Remove one of them."
        )
    if chosen.patches:
        print(
            "Caution: this fit is weighted by the jackknife, which biases sparse samples low. "
            "See docs/model.md."
        )
    return chosen


class WthetaLikelihood(Stage):
    """Applies the biases to the matter terms, and compares the result with the data."""

    Options = WthetaOptions
    takes_cosmologies = True
    parameters = BEYOND_LINEAR
    uses_cosmology = False

    @classmethod
    def options_for(cls, data: DataSet) -> type:
        """Add ``angle_range_I_J`` for each pair of samples."""
        names = [f"angle_range_{a}_{b}" for a, b in _pairs(data.require("wtheta"))]
        extra = [(name, tuple[float, float] | None, field(default=None)) for name in names]
        return make_dataclass("Options", extra, bases=(WthetaOptions,), frozen=True)

    def __init__(self, setup: Setup, options: WthetaOptions) -> None:
        super().__init__(setup, options)
        require_sound_mask(self.data, "w(theta)")
        if self.data.galaxies:
            logging.getLogger("clustercal").warning(
                "Caution: wtheta_like leaves out the galaxies. clustering_like fits them, as "
                "pipelines/mass_richness.ini does."
            )
        rows = with_chosen_covariance(options, self.data.require("wtheta"))
        self.probe, self.keep = self.model.part("wtheta"), kept_rows(options, self.data, rows)
        self.rows = rows.select(self.keep)
        if not is_positive_definite(self.rows.covariance):
            raise InputError(
                "The jackknife of the fitted rows cannot be inverted, as when bins hold no pairs. "
                "Raise [wtheta_like] theta_min, or fit with the analytic covariance."
            )
        self.likelihood = build_likelihood(
            self.rows.w,
            self.rows.covariance,
            self.rows.patches,
            options.correction or "hartlap",
            fitted=sum(high > low for low, high in self.model.context.ranges.values()),
        )
        self.kept = np.flatnonzero(self.keep)

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``wtheta`` and its theory vector."""
        terms = read_vector(block, "matter_w", "terms", 4 * len(self.keep))
        clusters = self.clusters(block)
        if block.has_value("cluster_bias", "row_factors"):
            size = 2 * len(self.keep)
            clusters.row_factors = read_vector(block, "cluster_bias", "row_factors", size)
        point = self.point(block)
        if self.probe.is_beyond_linear(point):
            point = point._replace(cosmology=self.setup.cosmology(block))
        theory = self.probe.predict(point, clusters, terms).take(self.kept, -1)
        self.put_likelihood(block, "wtheta", self.likelihood, theory)
        if self.detailed:
            block.put_double_array_1d("data_vector", "wtheta_kept", self.keep.astype(float))


__getattr__ = module_functions(WthetaLikelihood)
