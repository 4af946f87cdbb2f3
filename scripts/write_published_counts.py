"""Write the data vectors of costanzi2019.ini and des_y1.ini, from the papers' tables of counts."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from clustercal.arrays import SQUARE_DEGREE
from clustercal.catalogs.selection import read_area_curve
from clustercal.data import DataSet, Sample, Survey, write_datavector
from clustercal.data.samples import binned_sample, make_nodes

DATA = Path(__file__).resolve().parents[1] / "data"


def with_steep_abundance(sample: Sample) -> Sample:
    """Fill a bin as redMaPPer does, so that figures place it at its clusters' mean richness."""
    richness, z = np.meshgrid(np.geomspace(*sample.richness_range), np.linspace(*sample.z_range))
    weight = richness.ravel() ** -3.0  # dN / d ln(richness)
    return replace(sample, nodes=make_nodes(richness.ravel(), z.ravel(), sample.z_range, weight))


def samples(
    z: list[float], richness: list[float], counts: list[list[int]], sigma_z: float
) -> tuple[Sample, ...]:
    """Return the samples of a table of counts, indexed [slice][richness bin]."""
    even = (
        binned_sample(i, j, z_range, richness_range, counts[i][j], sigma_z * (1 + np.mean(z_range)))
        for i, z_range in enumerate(pairwise(z))
        for j, richness_range in enumerate(pairwise(richness))
    )
    return tuple(map(with_steep_abundance, even))


def published() -> dict[str, DataSet]:
    """Return each file's contents.

    The counts are the catalogues' own; the pipelines correct them for miscentring. That
    correction's error, about 1.2%, is common to all bins, and so is given as the area's.
    """
    sdss = DataSet(
        samples(
            [0.1, 0.3], [20, 27.9, 37.6, 50.3, 69.3, 140], [[3604, 1740, 942, 461, 217]], 0.007
        ),
        origin="SDSS DR8 redMaPPer v5.10: the counts of Costanzi et al. (2019), arXiv:1810.09456",
        survey=Survey(10263 * SQUARE_DEGREE, 0.012 * 10263 * SQUARE_DEGREE, richest=296.18),
    )
    z, curve = [0.2, 0.35, 0.5, 0.65], read_area_curve(DATA / "des_y1_area.csv", (0.2, 0.65))
    areas = tuple(curve.slice_means(np.array(z)).tolist())
    counts = [[762, 376, 123, 91], [1549, 672, 187, 147], [1612, 687, 205, 92]]
    des = DataSet(
        samples(z, [20, 30, 45, 60, 200], counts, 0.006),
        origin="DES Y1 redMaPPer: the counts of Abbott et al. (2020), arXiv:2002.11124",
        survey=Survey(max(areas), 0.012 * max(areas), areas, area_curve=curve, richest=234.50),
    )
    return {"sdss_counts.fits": sdss, "des_y1_counts.fits": des}


if __name__ == "__main__":
    for name, data in published().items():
        write_datavector(DATA / name, data)
