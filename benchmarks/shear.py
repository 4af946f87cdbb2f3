"""Stack shears beside dsigma and TreeCorr's NG: the same FITS file, on one thread.

Our times include the jackknife's patches, the cross component and the shape noise; the peers' are
for the stack alone. All include reading the file. dsigma is skipped if it is not installed.
"""

import argparse
import gc
import resource
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import treecorr
from astropy import units
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table

from clustercal.arrays import FloatArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.lensing import LensingFiles
from clustercal.catalogs.sources import ShearFiles
from clustercal.counting.patches import patch_centres
from clustercal.counting.points import Points
from clustercal.counting.shears import RESPONSE, TANGENTIAL, VARIANCE
from clustercal.counting.workers import Workers
from clustercal.statistics.lensing.stacking import source_geometry, sum_pairs

EDGES, ASSUMED = LensingFiles().annuli, FlatLambdaCDM(70, 0.3)
PLANES = 0.3, 0.9  # TreeCorr works in angles, so for it all lenses and sources share a redshift.


class Job(NamedTuple):
    """So many lenses and sources, in a square of `side` degrees."""

    lenses: int
    sources: int
    side: float


JOBS = {
    "small": Job(100, 200_000, 3.0),
    "medium": Job(400, 2_000_000, 10.0),
    "with randoms": Job(4_000, 2_000_000, 10.0),
    "wide": Job(10_000, 8_000_000, 40.0),
}


def scattered(rng: np.random.Generator, n: int, side: float) -> list[FloatArray]:
    """Return RA and Dec in degrees."""
    return [100 + rng.uniform(0, side, n), rng.uniform(-side / 2, side / 2, n) - 20]


def write_sources(path: Path, n: int, side: float, seed: int = 0) -> None:
    """Write shapes that are pure noise."""
    rng = np.random.default_rng(seed)
    columns = [*rng.normal(0, 0.26, (2, n)), rng.uniform(0.5, 2, n), rng.uniform(0.6, 1.5, n)]
    columns = [*scattered(rng, n, side), *(each.astype(np.float32) for each in columns)]
    Table(columns, names=("ra", "dec", "e1", "e2", "weight", "z")).write(path, overwrite=True)


def ours(
    lenses: Catalogue, path: Path, centres: FloatArray, lensing: LensingFiles
) -> tuple[FloatArray, FloatArray]:
    """Return DeltaSigma and its shape noise."""
    shear = ShearFiles((path,))
    geometry = source_geometry(shear, lensing)
    sums = sum_pairs([lenses], shear, geometry, EDGES, centres, Workers(1)).pairs.sum(axis=(0, 1)).T
    return TANGENTIAL @ sums / sums[RESPONSE], sums[VARIANCE] ** 0.5 / sums[RESPONSE]


def with_dsigma(lenses: Catalogue, path: Path) -> tuple[FloatArray, int]:
    """Return DeltaSigma and the number of pairs."""
    from dsigma.precompute import precompute
    from dsigma.stacking import excess_surface_density

    sources = Table.read(path)
    sources.rename_columns(("e1", "e2", "weight"), ("e_1", "e_2", "w"))
    table = Table({"ra": np.degrees(lenses.ra), "dec": np.degrees(lenses.dec), "z": lenses.z})
    table["w_sys"] = 1.0
    precompute(table, sources, EDGES * units.Mpc, cosmology=ASSUMED, comoving=False)
    from astropy.cosmology.units import with_H0

    found = excess_surface_density(table).to_value("Msun / pc2", with_H0(ASSUMED.H0))
    return found, int(table["sum 1"].sum())


def with_treecorr(lenses: Catalogue, path: Path, **settings: Any) -> FloatArray:
    """Return DeltaSigma for lenses and sources at the `PLANES`."""
    lens, source = ASSUMED.comoving_distance(PLANES).value
    angles = EDGES * (1 + PLANES[0]) / lens
    columns = {"ra_col": "ra", "dec_col": "dec", "g1_col": "e1", "g2_col": "e2", "w_col": "weight"}
    table = Table.read(path)
    arrays = {key.removesuffix("_col"): table[name].value for key, name in columns.items()}
    ng = treecorr.NGCorrelation(
        min_sep=angles[0], max_sep=angles[-1], nbins=len(EDGES) - 1, metric="Arc", **settings
    )
    ng.process(
        treecorr.Catalog(ra=lenses.ra, dec=lenses.dec, ra_units="rad", dec_units="rad"),
        treecorr.Catalog(**arrays, ra_units="deg", dec_units="deg"),
        num_threads=1,
    )
    return ng.xi * 1.662916e6 * (1 + PLANES[0]) * source / lens / (source - lens)


def timed(work: Callable[..., Any], *arguments: Any, **settings: Any) -> tuple[float, Any]:
    """Return the CPU seconds and the result."""
    gc.collect()  # TreeCorr's trees take seconds to free, which would be charged to the next code.
    start = time.process_time()
    result = work(*arguments, **settings)
    return time.process_time() - start, result


def make_lenses(job: Job) -> tuple[Catalogue, FloatArray]:
    """Return the lenses, and the centres of 100 patches."""
    rng = np.random.default_rng(1)
    ra, dec = np.radians(scattered(rng, job.lenses, job.side))
    x, y = np.radians(scattered(rng, 30_000, job.side))
    randoms = Points(x, y, np.ones(len(x)))
    return Catalogue(ra, dec, z=rng.uniform(0.2, 0.5, job.lenses)), patch_centres(randoms, 100, 1)


def compare(job: Job, path: Path, exact_treecorr: bool) -> None:
    """Print each code's CPU time, and its largest difference from us in units of the error."""
    write_sources(path, job.sources, job.side)
    lenses, centres = make_lenses(job)
    runs = [timed(ours, lenses, path, centres, LensingFiles()) for _ in range(3)]
    seconds, (value, error) = min(runs, key=lambda run: run[0])
    print(f"  {'clustercal':20}{seconds:8.2f} s", flush=True)

    def show(name: str, theirs: float, difference: FloatArray) -> None:
        shift = np.abs(difference).max()
        print(f"  {name:20}{theirs:8.2f} s {theirs / seconds:6.1f} times ours; off by {shift:.1e}")

    if find_spec("dsigma"):
        runs = [timed(with_dsigma, lenses, path) for _ in range(2)]
        theirs, (found, pairs) = min(runs, key=lambda run: run[0])
        show("dsigma", theirs, (found - value) / error)
        print(f"  {pairs:.2g} pairs: {pairs / seconds:.2g} a second, against {pairs / theirs:.2g}")
    lenses = Catalogue(lenses.ra, lenses.dec, z=np.full(job.lenses, PLANES[0]))
    seconds, (value, error) = timed(ours, lenses, path, centres, LensingFiles(source_z=PLANES[1:]))
    peers: dict[str, dict[str, float]] = {"default": {}} | (
        {"exact": {"bin_slop": 0, "angle_slop": 0}} if exact_treecorr else {}
    )
    for name, settings in peers.items():
        theirs, found = timed(with_treecorr, lenses, path, **settings)
        show(f"TreeCorr, {name}", theirs, (found - value) / error)


def whole_survey(millions: int, folder: Path) -> None:
    """Print our time and memory for DES Y1's clusters and randoms, with unsorted sources."""
    for tile in range(millions):
        write_sources(folder / f"{tile}.fits", 1_000_000, 70.0, tile)
    lenses, centres = make_lenses(Job(7_000 * 21, 0, 70.0))
    seconds, _ = timed(ours, lenses, folder / "*.fits", centres, LensingFiles())
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{millions} million sources, {len(lenses):,} lenses: {seconds:.0f} s, {memory:.1f} GB")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--survey", type=int, help="time only ours, on so many million sources")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        if args.survey:
            return whole_survey(args.survey, Path(folder))
        for name in args.jobs:
            print(f"{name}: {JOBS[name]}")
            compare(JOBS[name], Path(folder, "sources.fits"), name in ("small", "medium"))
    return None


if __name__ == "__main__":
    main()
