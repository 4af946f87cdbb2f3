"""Time the counts in bins of R and pi, with the jackknife, beside Corrfunc's without one."""

import argparse
import resource
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
from astropy.table import Table
from counting_jobs import Job, time_command, timed
from counting_peers import GET_CORRFUNC

from clustercal.arrays import FloatArray
from clustercal.counting.cylinders import Located
from clustercal.counting.estimator import SeparationEstimate, build_layer, estimate_xi
from clustercal.counting.patches import patch_centres
from clustercal.counting.workers import Workers
from clustercal.measure.settings import LineOfSight


@dataclass(frozen=True)
class Cone:
    """A job's samples, uniform in volume between two distances. Lengths are Mpc/h.

    Corrfunc would take hours on the largest, so only a `fraction` of the area is timed. On the
    whole area, RR is counted within `groups`, as a measurement would.
    """

    job: Job
    depth: tuple[float, float]
    fraction: float = 1.0
    groups: int = 1
    pi_edges: tuple[float, ...] = LineOfSight().pi_edges
    r_edges: tuple[float, ...] = LineOfSight().r_edges

    def draw(self, n: int, rng: np.random.Generator, weighted: bool) -> Located:
        """Draw points in the part of the cone that is timed."""
        distance = np.cbrt(rng.uniform(self.depth[0] ** 3, self.depth[1] ** 3, n))
        return Located(self.job.part(self.fraction).draw(n, rng, weighted), distance)


def _job(name: str, sizes: tuple[int, ...], multiple: int, area: float) -> Job:
    return Job(name, sizes, multiple, area, (0, 0), 0)


SHORT = (0, 10, 20, 30, 40)
SDSS = Cone(_job("SDSS-like", (3400, 1800, 1000), 40, 7600), (290, 910), 1 / 2)
GALAXIES = Cone(_job("galaxies", (300_000,), 20, 8000), (440, 1160), 1 / 80, 10)
CONES = {
    "sdss": SDSS,
    "sdss-short": replace(SDSS, fraction=1, pi_edges=SHORT),
    "small": Cone(_job("small", (5000,), 20, 7600), (290, 910), pi_edges=SHORT),
    "des": Cone(_job("DES-like", (12_000, 5500, 1800, 1700), 40, 4100), (570, 1640), 1 / 5),
    "lsst": Cone(
        _job("LSST-like", (600_000, 240_000, 160_000), 30, 20_000), (570, 2600), 1 / 200, 6
    ),
    "galaxies": GALAXIES,
    "galaxies-dense": replace(
        GALAXIES, job=_job("dense", (3_000_000,), 20, 8000), fraction=1 / 2000
    ),
    "galaxies-short": replace(GALAXIES, fraction=1 / 20, pi_edges=SHORT),
    "galaxies-fine": replace(
        GALAXIES,
        fraction=1 / 20,
        pi_edges=tuple(range(0, 62, 2)),
        r_edges=tuple(np.geomspace(0.5, 30, 16)),
    ),
    "two-samples": Cone(
        _job("two samples", (40_000, 15_000), 15, 3000),
        (800, 1400),
        1 / 8,
        pi_edges=tuple(range(0, 85, 5)),
        r_edges=tuple(np.geomspace(2, 50, 9)),
    ),
}
# Like DESI's luminous red galaxies: so many in 14,000 square degrees, from z = 0.2 to 0.95.
SURVEY_GALAXIES = 3_000_000
SURVEY = Job("with galaxies", (4000, 2000, 1000), 30, 14_000, (25, 60), 4, n_slices=5)
# Corrfunc searches the sphere around each cylinder, so long cylinders want a finer grid.
COARSE_GRIDS = [(1, 1, 1), (2, 2, 1), (2, 2, 2), (3, 3, 2), (4, 4, 2)]
FINE_GRIDS = [(4, 4, 2), (6, 6, 2), (8, 8, 4), (12, 12, 4)]


def ours(
    cone: Cone, data: list[Located], randoms: list[Located], centres: FloatArray
) -> SeparationEstimate:
    """Assign patches, build trees, count every pair and make the jackknife's realisations."""
    layer = build_layer(data, randoms, cone.groups, centres, Workers(1))
    return estimate_xi(layer, layer, np.array(cone.r_edges), np.array(cone.pi_edges), Workers(1))


def corrfunc(cone: Cone, a: Located, b: Located, refinement: tuple[int, int, int]) -> float:
    """Return the weight of the ordered pairs in all bins together."""
    from Corrfunc.mocks import DDrppi_mocks

    columns: dict[str, FloatArray] = {}
    for k, x in enumerate([a] if a is b else [a, b], start=1):
        columns |= {f"RA{k}": np.degrees(x.points.ra), f"DEC{k}": np.degrees(x.points.dec)}
        columns |= {f"CZ{k}": x.distance, f"weights{k}": x.points.weight}
    found = DDrppi_mocks(
        a is b, 1, 1, cone.pi_edges[-1], np.array(cone.r_edges, float), **columns,
        is_comoving_dist=True, weight_type="pair_product", max_cells_per_dim=200,
        **{f"{axis}bin_refine_factor": n for axis, n in zip("xyz", refinement, strict=True)},
    )  # fmt: skip
    return float(found["npairs"] @ found["weightavg"])


def compare(name: str, cone: Cone, with_peer: bool) -> None:
    """Print both CPU times. Corrfunc gets the grid that is fastest for the largest RR."""
    job, rng = cone.job.part(cone.fraction), np.random.default_rng(1)
    data = [cone.draw(n, rng, False) for n in job.sizes]
    randoms = [cone.draw(n * job.multiple, rng, True) for n in job.sizes]
    centres = patch_centres(randoms[0].points, job.n_patches, seed=1)
    ours(cone, data[:1], data[:1], centres)  # compiles
    runs = 3 if cone.groups == 1 else 1
    seconds, found = timed(partial(ours, cone, data, randoms, centres), runs=runs)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{name:16}{cone.fraction:9.3f}{seconds:9.2f}{peak:9.2f}", end="", flush=True)
    if with_peer:
        largest, weight = randoms[0], randoms[0].points.weight
        grids = FINE_GRIDS if cone.pi_edges[-1] > 3 * cone.r_edges[-1] else COARSE_GRIDS
        trials = {x: timed(partial(corrfunc, cone, largest, largest, x), runs=1) for x in grids}
        best = min(trials, key=trials.__getitem__)
        theirs, rr = trials[best]
        for a, b in list(combinations_with_replacement(randoms + data, 2))[1:]:
            theirs += timed(partial(corrfunc, cone, a, b, best), runs=1)[0]
        # Its line of sight is to the pair's midpoint, so its bins are not quite ours.
        ratio = found.random_share[0, 0].sum() * (weight.sum() ** 2 - weight @ weight) / rr
        print(f"{theirs:10.2f}{theirs / seconds:8.1f}{ratio:13.4f}  {best}", end="")
    print()


def add_galaxies(job: Job, count: int, folder: Path) -> None:
    """Add galaxies to a job's config, with 20 weighted randoms each, about uniform in volume."""
    rng = np.random.default_rng(2)
    for name, size in ("galaxies", count), ("galaxy_randoms", 20 * count):
        points, z = (
            job.draw(size, rng, weighted=True),
            rng.uniform(0.2**2.5, 0.95**2.5, size) ** 0.4,
        )
        columns = {"RA": np.degrees(points.ra), "DEC": np.degrees(points.dec)}
        columns |= {"Z": z.astype(np.float32), "WEIGHT": points.weight.astype(np.float32)}
        Table(columns, copy=False).write(folder / f"{name}.fits")
    with (folder / "job.ini").open("a") as config:
        config.write(
            "[galaxies]\nfile = galaxies.fits\nsigma_z = 0\nrandoms = galaxy_randoms.fits\n"
        )


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=CONES, help=f"some of {', '.join(CONES)}")
    parser.add_argument("--whole", action="store_true", help="time us alone, on the whole area")
    parser.add_argument(
        "--command", type=int, metavar="GALAXIES", help="time all of `clustercal measure` instead"
    )
    args = parser.parse_args()
    if args.command:
        job = SURVEY.part(min(args.command / SURVEY_GALAXIES, 1))
        time_command(job, runs=1, add_inputs=partial(add_galaxies, job, args.command))
        return
    if not (has_peer := bool(find_spec("Corrfunc"))):
        print(GET_CORRFUNC)
    print(f"{'job':16}{'of area':>9}{'ours, s':>9}{'peak, GB':>9}", end="")
    print(f"{'Corrfunc':>10}{'/ ours':>8}{'RR / its RR':>13}")
    for name in args.jobs:
        cone = replace(CONES[name], fraction=1) if args.whole else replace(CONES[name], groups=1)
        compare(name, cone, has_peer and not args.whole)


if __name__ == "__main__":
    main()
