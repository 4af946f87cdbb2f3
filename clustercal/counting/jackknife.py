"""The delete-one jackknife, from each patch's inside and crossing pairs."""

from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from clustercal.arrays import FloatArray
from clustercal.errors import InputError, suggest

METHODS = ("corrected", "simple")


@dataclass(frozen=True, eq=False)
class PatchSums:
    """Sums of w_i w_j over ordered pairs of points, with one row per patch.

    `inside` has the pairs with both points in the patch, and `crossing` those with just one. A
    crossing pair therefore stands in two rows.
    """

    inside: FloatArray
    crossing: FloatArray

    def __add__(self, other: "PatchSums") -> "PatchSums":
        return PatchSums(self.inside + other.inside, self.crossing + other.crossing)

    def transposed(self) -> "PatchSums":
        """Exchange the two catalogues, in sums that are indexed [patch, sample, sample, ...]."""
        return PatchSums(self.inside.swapaxes(1, 2), self.crossing.swapaxes(1, 2))

    def total(self) -> FloatArray:
        """Return the sum over all pairs."""
        return self.inside.sum(axis=0) + self.crossing.sum(axis=0) / 2

    def without_each_patch(self, dropped: float) -> FloatArray:
        """Return the sums without a patch's inside pairs and a fraction of its crossing pairs."""
        return self.total() - self.inside - dropped * self.crossing


def dropped_fraction(method: str, n_patches: int) -> float:
    """Return the fraction of its crossing pairs that is removed with a patch.

    Notes
    -----
    The simple jackknife removes them all, and overestimates their variance. The corrected one
    removes n / (2 + sqrt(2) (n - 1)) (Mohammad & Percival 2022).
    """
    if method not in METHODS:
        raise InputError(f"[jackknife] method = {method} is unknown. {suggest(method, METHODS)}")
    return 1.0 if method == "simple" else n_patches / (2 + 2**0.5 * (n_patches - 1))


def jackknife_covariance(realisations: FloatArray) -> FloatArray:
    """Return the covariance of a vector from its realisations, with shape (n_patches, n).

    Notes
    -----
    Baxter et al. (2016), Eqs. 7 and 8.
    """
    n_patches = len(realisations)
    residuals = realisations - realisations.mean(axis=0)
    # With one thread, the order of the sum does not depend on the number of cores.
    with threadpool_limits(1, "blas"):
        return (n_patches - 1) / n_patches * (residuals.T @ residuals)
