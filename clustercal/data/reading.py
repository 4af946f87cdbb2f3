"""Read a data vector from its FITS file."""

import warnings
import zlib
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from astropy import units
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from clustercal.arrays import ARCMIN, SQUARE_DEGREE, FloatArray
from clustercal.data.cards import get_text, read_records, unescape
from clustercal.data.cells import Cells
from clustercal.data.checks import check_datavector
from clustercal.data.contents import Correlations, DataSet, Nodes, Sample, Window
from clustercal.data.survey import Abundance, DeltaSummary, Dropped, Patches, Survey, Trend
from clustercal.data.writing import FORMAT_VERSION, nz
from clustercal.errors import InputError
from clustercal.version import VERSION

Record = TypeVar("Record")


def read_datavector(path: str | Path) -> DataSet:
    """Read a file that `write_datavector` wrote, and refuse any that a fit could not trust."""
    if not Path(path).is_file():
        raise InputError(
            f"{path}: no such data vector. Paths are relative to the working folder; "
            "`clustercal measure` makes the file."
        )
    try:
        with warnings.catch_warnings():
            # astropy only warns of a file that ends early; that is refused below.
            warnings.simplefilter("ignore", AstropyWarning)
            with fits.open(path, memmap=False, lazy_load_hdus=False) as hdus:
                _check_format(hdus, path)
                data = _datavector(hdus)
                check_datavector(data, str(path))
                _check_nz(hdus["nz_cluster"].data, data, path)
    except (OSError, EOFError, zlib.error, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: not a whole clustercal data vector; it is truncated, damaged or not FITS "
            f"({str(error).split('. ')[0]}). Copy it again, or remake it with `clustercal measure`."
        ) from error
    return data


def _check_format(hdus: fits.HDUList, path: str | Path) -> None:
    header = hdus[0].header
    if "CLCALFMT" not in header:
        twopoint = any(hdu.header.get("2PTDATA") for hdu in hdus)
        raise InputError(
            f"{path}: a {'twopoint' if twopoint else 'FITS'} file that clustercal did not write "
            f"(it holds {', '.join(hdu.name or 'a table' for hdu in hdus)}). A fit needs the "
            "clusters' richnesses and redshifts too: make the file with `clustercal measure`."
        )
    if header["CLCALFMT"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: format {header['CLCALFMT']}, written by clustercal {header['CLCALVER']}; "
            f"this is {VERSION}, which reads up to format {FORMAT_VERSION}. Upgrade clustercal."
        )
    if len(hdus) <= header["NEXTEND"]:
        raise EOFError(f"{len(hdus) - 1} of its {header['NEXTEND']} extensions are there")
    for hdu in hdus:
        _ = hdu.data


def _check_nz(table: fits.FITS_rec, data: DataSet, path: str | Path) -> None:
    edges = np.append(table["Z_LOW"], table["Z_HIGH"][-1])
    on_grid = np.allclose(table["Z_MID"], (edges[:-1] + edges[1:]) / 2, rtol=0, atol=1e-7)
    for number, sample in enumerate(data.samples, start=1):
        expected = nz(sample, edges)
        if not (on_grid and np.allclose(table[f"BIN{number}"], expected, 0, 1e-5 * expected.max())):
            raise InputError(
                f"{path}: nz_cluster BIN{number} disagrees with the table WINDOWS, from which it "
                "was written. Fits use WINDOWS, so an edit to nz_cluster would have no effect. "
                "Measure again with the redshifts or errors ([clusters] sigma_z) that you want."
            )


def _datavector(hdus: fits.HDUList) -> DataSet:
    truth = hdus["TRUTH"].data if "TRUTH" in hdus else []
    crossed = "CROSS_SLICES" in hdus
    analytic = _floats(hdus["ANALYTIC_COVMAT"].data) if "ANALYTIC_COVMAT" in hdus else None
    return DataSet(
        samples=_samples(hdus),
        wtheta=replace(_correlations(hdus["wtheta"], hdus["COVMAT"]), analytic=analytic),
        config=get_text(hdus[0].header, "CFG"),
        origin=get_text(hdus[0].header, "ORG"),
        truth={unescape(row["NAME"]): float(row["VALUE"]) for row in truth},
        cross_slices=_correlations(hdus["CROSS_SLICES"], hdus["CROSS_COVMAT"]) if crossed else None,
        cross_covariance=_floats(hdus["JOINT_COVMAT"].data) if "JOINT_COVMAT" in hdus else None,
        cells=_cells(hdus["CELLS"], hdus["CELL_GEOMETRY"].data) if "CELLS" in hdus else None,
        survey=_survey(hdus),
    )


def _floats(values: FloatArray) -> FloatArray:
    return np.array(values, dtype=np.float64)


def _correlations(hdu: fits.BinTableHDU, covariance: fits.ImageHDU) -> Correlations:
    def radians(name: str) -> FloatArray:
        return _floats(hdu.data[name]) * units.Unit(hdu.columns[name].unit).to(units.rad)

    return Correlations(
        first=hdu.data["BIN1"].astype(np.int64) - 1,
        second=hdu.data["BIN2"].astype(np.int64) - 1,
        angle_bin=hdu.data["ANGBIN"].astype(np.int64),
        theta_min=radians("ANGLEMIN"),
        theta_max=radians("ANGLEMAX"),
        w=_floats(hdu.data["VALUE"]),
        pairs=_floats(hdu.data["NPAIRS"]),
        covariance=_floats(covariance.data),
        covariance_method=unescape(hdu.header["COVMETH"]),
        patches=hdu.header["NPATCH"],
    )


def _samples(hdus: fits.HDUList) -> tuple[Sample, ...]:
    nodes, windows = read_records(hdus["NODES"], Nodes), read_records(hdus["WINDOWS"], Window)
    return tuple(
        Sample(
            slice_index=int(row["Z_BIN"]) - 1,
            richness_index=int(row["RICHNESS_BIN"]) - 1,
            z_range=(float(row["Z_MIN"]), float(row["Z_MAX"])),
            richness_range=(float(row["RICHNESS_MIN"]), float(row["RICHNESS_MAX"])),
            count=int(row["COUNT"]),
            nodes=its_nodes,
            window=window,
            split_index=int(row["SPLIT_BIN"]) - 1 if row["SPLIT_BIN"] else None,
            split_range=(float(row["SPLIT_MIN"]), float(row["SPLIT_MAX"])),
            mean_weight=float(row["MEAN_WEIGHT"]),
        )
        for row, its_nodes, window in zip(hdus["SAMPLES"].data, nodes, windows, strict=True)
    )


def _cells(hdu: fits.BinTableHDU, geometry: fits.FITS_rec) -> Cells:
    counts, share, kind = (
        hdu.data[name].reshape(len(hdu.data), -1) for name in ("COUNTS", "SHARE", "KIND")
    )
    return Cells(
        nside=hdu.header["NSIDE"],
        pixel=hdu.data["PIXEL"].astype(np.int64),
        counts=_floats(counts),
        share=_floats(share),
        kind=kind.astype(np.int64) - 1,
        theta_edges=_floats(geometry["THETA_EDGES"][0]) * ARCMIN,
        separations=_floats(geometry["SEPARATIONS"]),
        noise=_floats(geometry["NOISE"]),
        redundancy=_floats(geometry["REDUNDANCY"]),
    )


def _survey(hdus: fits.HDUList) -> Survey:
    def every(name: str, kind: type[Record]) -> tuple[Record, ...]:
        return read_records(hdus[name], kind) if name in hdus else ()

    def only(name: str, kind: type[Record]) -> Record | None:
        return next(iter(every(name, kind)), None)

    header = hdus[0].header
    areas = hdus["SLICE_AREAS"].data["AREA"] if "SLICE_AREAS" in hdus else []
    cuts = (line.split(" ", 1) for line in get_text(header, "CUT").splitlines())
    return Survey(
        area=header["AREA"] * SQUARE_DEGREE if "AREA" in header else None,
        area_error=header.get("AREAERR", 0.0) * SQUARE_DEGREE,
        slice_areas=tuple(float(area) * SQUARE_DEGREE for area in areas),
        split=get_text(header, "SPL"),
        patches=only("PATCHES", Patches),
        dropped=tuple(Dropped(int(count), reason) for count, reason in cuts),
        trends=every("TRENDS", Trend),
        abundances=every("ABUNDANCES", Abundance),
        delta=only("DELTA", DeltaSummary),
        sz_delta=only("SZ_DELTA", DeltaSummary),
        notes=tuple(get_text(header, "NOT").splitlines()),
    )
