"""Make the two inputs of measurement/planck_sz.ini, from the files that Planck released.

    python examples/planck_sz.py UNION.fits SZ_thetas.txt SZ_skyfracs.txt SZ_ylims.txt SZ_cat.txt

The noise is that of the finder MMF3, whose signal-to-noise is in SZ_cat.txt. Without that file the
union catalogue's is used. It is the highest of three finders', so 507 clusters pass 6 and not 438.
"""

import sys
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

NOISE, CLUSTERS = Path("catalogs/planck_noise.csv"), Path("catalogs/planck_sz.csv")


def convert(union_file, *tables):
    """Return the table of noise, by patch and filter size, and that of the clusters."""
    sizes, sky_fractions, noise, *mmf3 = map(np.loadtxt, tables)
    size, patch = np.meshgrid(sizes, range(len(sky_fractions)), indexing="ij")
    area = 41252.96 * sky_fractions[patch]  # square degrees
    columns = {"patch": patch, "area": area, "size": size, "noise": noise}

    union = fits.getdata(union_file)
    sample = union[union["COSMO"]]
    clusters = Table({name: sample[name] for name in ("RA", "DEC", "REDSHIFT", "SNR")})
    if mmf3:
        # SZ_cat.txt has no positions, but it lists its clusters in the union catalogue's order.
        rows, candidates = [], iter(range(len(clusters)))
        for z, _, ratio in mmf3[0]:
            is_same = (abs(clusters["REDSHIFT"] - z) < 1e-4) & (clusters["SNR"] > ratio - 1e-3)
            rows.append(next(row for row in candidates if is_same[row]))
        clusters = clusters[rows]
        clusters["SNR"] = mmf3[0][:, 2]
    return Table({name: x.ravel() for name, x in columns.items()}), clusters


if len(sys.argv) not in (5, 6):
    sys.exit(__doc__)
for file in sys.argv[1:]:
    if not Path(file).is_file():
        sys.exit(f"{file} is not there. docs/gas.md says where to get Planck's files.")
for output in (NOISE, CLUSTERS):
    if output.exists():
        sys.exit(f"{output} exists. Remove it to have it made again.")
try:
    noise, clusters = convert(*sys.argv[1:])
except (OSError, ValueError, LookupError, StopIteration) as error:
    sys.exit(f"These are not Planck's files, or not in this order ({error!r}).\n\n{__doc__}")
NOISE.parent.mkdir(exist_ok=True)
noise.write(NOISE)
clusters.write(CLUSTERS)
print(f"Wrote {NOISE}, and {len(clusters)} clusters in {CLUSTERS}")
