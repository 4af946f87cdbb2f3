"""Read a light cone of halos."""

from dataclasses import replace

import numpy as np

from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.columns import Names, need_column, row_list
from clustercal.catalogs.loading import CatalogueFile, read_points
from clustercal.catalogs.tables import open_table
from clustercal.catalogs.units import has_little_h
from clustercal.errors import InputError
from clustercal.mocks.settings import HaloFile

_REDSHIFT: Names = [["z_obs", "z_spec", "z", "redshift"]]
_MASS: Names = [["m200m", "m200b", "mass"]]
_MASS_RANGE = (1e6, 1e17)


def read_halos(source: HaloFile, h0: float) -> Catalogue:
    """Return the halos, with the column ``mass`` in Msun."""
    assert source.file is not None
    with open_table(source.file, "halos", source.table) as table:
        z = need_column(table, "halos", "z", source.z, _REDSHIFT)
        name = need_column(table, "halos", "mass", source.mass, _MASS)
        if has_little_h(table.units.get(name, "")) not in (None, source.mass_unit == "msun/h"):
            raise InputError(
                f"{source.file}: column {name} is in {table.units[name]}, but [halos] mass_unit is "
                f"{source.mass_unit}. Change the one that is wrong."
            )
        layout = CatalogueFile(
            cuts=source.cuts, angle_unit=source.angle_unit, ra=source.ra, dec=source.dec
        )
        halos = read_points(table, "halos", layout, {"z": z}, {"mass": name})
    mass, (low, high) = halos.columns["mass"].astype(float), _MASS_RANGE
    if np.any(bad := (mass < low) | (mass > high)):
        where = "" if source.cuts else f" in {row_list(np.flatnonzero(bad))}"
        raise InputError(
            f"{source.file}: column {name} is not a mass from {low:g} to {high:g}{where} (the "
            f"first is {mass[bad][0]:g}). Give M200m itself, not its logarithm, in Msun or "
            f"Msun/h. [halos] mass may be a formula, such as 10**{name}."
        )
    unit = h0 if source.mass_unit == "msun/h" else 1
    return replace(halos, z=halos["z"].astype(float), columns={"mass": mass / unit})
