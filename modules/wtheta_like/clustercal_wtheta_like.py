"""CosmoSIS module: the likelihood of the measured w(theta) (Baxter et al. 2016, section 5.4)."""

import numpy as np
from cosmosis import DataBlock

from clustercal.arrays import ARCMIN, BoolArray
from clustercal.data import Correlations, DataSet
from clustercal.errors import InputError
from clustercal.host.options import Options
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage, read_vector
from clustercal.inference.likelihood import CORRECTIONS, build_likelihood, of_pair, within_angles
from clustercal.probes.wtheta import cluster_wtheta


def kept_rows(options: Options, data: DataSet) -> BoolArray:
    """Return the rows that the scale and pair cuts leave."""
    rows = data.require("wtheta")
    slices = np.array([sample.slice_index for sample in data.samples])
    n_slices = slices.max() + 1
    low, high = (
        np.resize(options.numbers(name, default, (1, n_slices)), n_slices)[slices[rows.first]]
        for name, default in (("theta_min", 0.0), ("theta_max", np.inf))
    )
    keep = within_angles(rows, low * ARCMIN, high * ARCMIN)

    measured = set(zip(rows.first + 1, rows.second + 1, strict=True))
    pairs = {
        f"{a},{b}": of_pair(rows, a - 1, b - 1) for pair in measured for a, b in (pair, pair[::-1])
    }
    for pair, its_rows in pairs.items():
        low, high = options.numbers(f"angle_range_{pair.replace(',', '_')}", (0, np.inf), (2,))
        keep &= ~its_rows | within_angles(rows, low * ARCMIN, high * ARCMIN)
    for pair in options.text("cut_pairs", "").split():
        if pair not in pairs:
            raise InputError(
                f"[{options.section}] cut_pairs names {pair}, which is not a pair of the data "
                f"vector. Choose from: {' '.join(f'{a},{b}' for a, b in sorted(measured))}."
            )
        keep &= ~pairs[pair]
    if not keep.any():
        raise InputError(
            f"The cuts in [{options.section}] leave no data. The bins span "
            f"{rows.theta_min.min() / ARCMIN:g} to {rows.theta_max.max() / ARCMIN:g} arcmin, and "
            "a bin is kept only if it lies wholly within the cuts."
        )
    return keep


def with_chosen_covariance(options: Options, rows: Correlations) -> Correlations:
    """Return the rows with the covariance to fit by. A correction implies the jackknife."""
    estimated = rows.patches or (
        rows.jackknife and ("correction" in options or not rows.usable.all())
    )
    choice = options.choice(
        "covariance", ("analytic", "jackknife"), "jackknife" if estimated else "analytic"
    )
    chosen = rows if choice == "analytic" else rows.with_jackknife()
    if bool(chosen.patches) != (choice == "jackknife") or not chosen.usable.all():
        raise InputError(
            f"[{options.section}] covariance = {choice}, but the data vector has no such "
            "covariance for all the rows kept. Remove that line, or measure again."
        )
    both_set = choice == "analytic" and "covariance" in options
    if both_set and options.choice("correction", CORRECTIONS, "none") != "none":
        raise InputError(
            f"[{options.section}] correction is for the jackknife, and does nothing with "
            "covariance = analytic. Remove one of them."
        )
    if chosen.patches:
        print(
            "Caution: this fit is weighted by the jackknife, which biases sparse samples low. "
            "See docs/covariance.md."
        )
    return chosen


class WthetaLikelihood(Stage):
    """Applies the biases to the matter terms, and compares the result with the data."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.keep = kept_rows(setup.options, self.data)
        self.rows = with_chosen_covariance(
            setup.options, self.data.require("wtheta").select(self.keep)
        )
        self.likelihood = build_likelihood(
            self.rows.w,
            self.rows.covariance,
            self.rows.patches,
            setup.options.choice("correction", CORRECTIONS, "hartlap"),
            fitted=sum(high > low for low, high in setup.limits.values()),
        )
        self.term_index = np.arange(4 * len(self.keep)).reshape(4, -1)[:, self.keep]

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``wtheta`` and its theory vector."""
        terms = read_vector(block, "matter_w", "terms", 4 * len(self.keep))
        bias = read_vector(block, "cluster_bias", "bias", len(self.data.samples))
        first, second = bias.take(self.rows.first, -1), bias.take(self.rows.second, -1)
        if block.has_value("cluster_bias", "row_factors"):
            factors = read_vector(block, "cluster_bias", "row_factors", 2 * len(self.keep))
            first = first * factors.take(self.term_index[0], -1)
            second = second * factors.take(self.term_index[1], -1)
        theory = cluster_wtheta(terms.take(self.term_index, -1).swapaxes(0, -2), first, second)
        self.put_likelihood(block, "wtheta", self.likelihood, theory)
        if self.detailed:
            block.put_double_array_1d("data_vector", "wtheta_kept", self.keep.astype(float))


setup, execute = module_functions(WthetaLikelihood)
