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

if len(sys.argv) not in (5, 6):
    sys.exit(__doc__)
union_file, *tables = sys.argv[1:]
sizes, sky_fractions, noise, *mmf3 = map(np.loadtxt, tables)
Path("catalogs").mkdir(exist_ok=True)

size, patch = np.meshgrid(sizes, range(len(sky_fractions)), indexing="ij")
columns = {"patch": patch, "area": 41252.96 * sky_fractions[patch], "size": size, "noise": noise}
Table({name: x.ravel() for name, x in columns.items()}).write("catalogs/planck_noise.csv")

union = fits.getdata(union_file)
clusters = Table({name: union[name][union["COSMO"]] for name in ("RA", "DEC", "REDSHIFT", "SNR")})
if mmf3:
    # SZ_cat.txt has no positions, but it lists its clusters in the union catalogue's order.
    rows, candidates = [], iter(range(len(clusters)))
    for z, _, ratio in mmf3[0]:
        is_same = (abs(clusters["REDSHIFT"] - z) < 1e-4) & (clusters["SNR"] > ratio - 1e-3)
        rows.append(next(row for row in candidates if is_same[row]))
    clusters = clusters[rows]
    clusters["SNR"] = mmf3[0][:, 2]
clusters.write("catalogs/planck_sz.csv")
print(f"Wrote catalogs/planck_noise.csv, and {len(clusters)} clusters in catalogs/planck_sz.csv")
