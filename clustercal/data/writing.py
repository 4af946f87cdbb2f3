"""Write a data vector as a CosmoSIS twopoint FITS file. docs/file_formats.md has the layout."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from astropy.io import fits

from clustercal.arrays import ARCMIN, SQUARE_DEGREE, FloatArray
from clustercal.data.cards import escape, put_text, records_table, table
from clustercal.data.cells import Cells
from clustercal.data.checks import check_datavector
from clustercal.data.contents import Correlations, DataSet, Sample
from clustercal.data.survey import Survey
from clustercal.files import atomic_path
from clustercal.version import VERSION

FORMAT_VERSION = 1
NZ_STEP = 0.001


def write_datavector(path: str | Path, data: DataSet) -> None:
    """Write `data` whole or not at all. Equal data vectors give identical files."""
    hdus = file_hdus(data, str(path))
    with atomic_path(path) as scratch:
        hdus.writeto(scratch, overwrite=True)


def file_hdus(data: DataSet, name: str) -> fits.HDUList:
    """Check `data`, and lay it out for the file `name`."""
    check_datavector(data, name)
    covariance = fits.ImageHDU(data.wtheta.covariance, name="COVMAT")
    covariance.header.update({"COVDATA": True, "NAME_0": "wtheta", "STRT_0": 0})
    wtheta = _correlations_table("wtheta", data.wtheta)
    wtheta.header.update({"2PTDATA": True, "QUANT1": "GPR", "QUANT2": "GPR", "WINDOWS": "SAMPLE"})
    wtheta.header.update({"KERNEL_1": "nz_cluster", "KERNEL_2": "nz_cluster"})
    hdus = [
        covariance,
        wtheta,
        _nz_table(data.samples),
        _samples_table(data.samples),
        records_table("NODES", [sample.nodes for sample in data.samples]),
        records_table("WINDOWS", [sample.window for sample in data.samples]),
        *_optional_hdus(data),
    ]
    return fits.HDUList([_primary(data, len(hdus)), *hdus])


def nz_edges(samples: Sequence[Sample]) -> FloatArray:
    """Return a redshift grid from 0 that holds every window."""
    top = max(sample.window.support()[1] for sample in samples)
    return NZ_STEP * np.arange(int(top / NZ_STEP) + 3, dtype=np.float64)


def nz(sample: Sample, edges: FloatArray) -> FloatArray:
    """Return the mean density of true redshifts between each two edges."""
    return np.maximum(np.diff(sample.window.cumulative(edges)), 0) / np.diff(edges)


def _primary(data: DataSet, n_extensions: int) -> fits.PrimaryHDU:
    hdu = fits.PrimaryHDU()
    header, survey = hdu.header, data.survey
    header["CLCALFMT"] = (FORMAT_VERSION, "version of the clustercal data vector format")
    header["CLCALVER"] = (VERSION, "version of clustercal")
    header["NEXTEND"] = (n_extensions, "number of extensions")
    if survey.area is not None:
        header["AREA"] = (survey.area / SQUARE_DEGREE, "[deg2] effective area")
        header["AREAERR"] = (survey.area_error / SQUARE_DEGREE, "[deg2] its standard deviation")
    put_text(header, "ORG", data.origin)
    put_text(header, "CFG", data.config)
    put_text(header, "SPL", survey.split)
    put_text(header, "CUT", "".join(f"{d.count} {_one_line(d.reason)}" for d in survey.dropped))
    put_text(header, "NOT", "".join(map(_one_line, survey.notes)))
    return hdu


def _one_line(text: str) -> str:
    return " ".join(text.splitlines()) + "\n"


def _correlations_table(name: str, rows: Correlations) -> fits.BinTableHDU:
    hdu = table(
        name,
        {
            "BIN1": rows.first + 1,
            "BIN2": rows.second + 1,
            "ANGBIN": rows.angle_bin,
            "VALUE": rows.w,
            "ANG": rows.theta / ARCMIN,
            "ANGLEMIN": rows.theta_min / ARCMIN,
            "ANGLEMAX": rows.theta_max / ARCMIN,
            "NPAIRS": rows.pairs,
        },
    )
    for column in ("ANG", "ANGLEMIN", "ANGLEMAX"):
        hdu.columns[column].unit = "arcmin"
    hdu.header["COVMETH"] = (escape(rows.covariance_method), "source of the covariance")
    hdu.header["NPATCH"] = (rows.patches, "jackknife patches; 0 if the covariance is exact")
    return hdu


def _nz_table(samples: Sequence[Sample]) -> fits.BinTableHDU:
    edges = nz_edges(samples)
    columns = {"Z_LOW": edges[:-1], "Z_MID": (edges[:-1] + edges[1:]) / 2, "Z_HIGH": edges[1:]}
    columns |= {f"BIN{i}": nz(sample, edges) for i, sample in enumerate(samples, start=1)}
    hdu = table("nz_cluster", columns)
    hdu.header.update({"NZDATA": True, "NBIN": len(samples), "NZ": len(edges) - 1})
    return hdu


def _samples_table(samples: Sequence[Sample]) -> fits.BinTableHDU:
    return table(
        "SAMPLES",
        {
            "NAME": [s.name for s in samples],
            "Z_BIN": [s.slice_index + 1 for s in samples],
            "RICHNESS_BIN": [s.richness_index + 1 for s in samples],
            "SPLIT_BIN": [0 if s.split_index is None else s.split_index + 1 for s in samples],
            "Z_MIN": [float(s.z_range[0]) for s in samples],
            "Z_MAX": [float(s.z_range[1]) for s in samples],
            "RICHNESS_MIN": [float(s.richness_range[0]) for s in samples],
            "RICHNESS_MAX": [float(s.richness_range[1]) for s in samples],
            "SPLIT_MIN": [float(s.split_range[0]) for s in samples],
            "SPLIT_MAX": [float(s.split_range[1]) for s in samples],
            "COUNT": [s.count for s in samples],
            "MEAN_WEIGHT": [float(s.mean_weight) for s in samples],
        },
    )


def _optional_hdus(data: DataSet) -> list[fits.BinTableHDU | fits.ImageHDU]:
    hdus = []
    if data.truth:
        values = np.array(list(data.truth.values()), dtype=float)
        hdus.append(table("TRUTH", {"NAME": list(map(escape, data.truth)), "VALUE": values}))
    if data.wtheta.analytic is not None:
        hdus.append(fits.ImageHDU(data.wtheta.analytic, name="ANALYTIC_COVMAT"))
    if data.cross_slices is not None:
        hdus.append(_correlations_table("CROSS_SLICES", data.cross_slices))
        hdus.append(fits.ImageHDU(data.cross_slices.covariance, name="CROSS_COVMAT"))
    if data.cross_covariance is not None:
        hdus.append(fits.ImageHDU(data.cross_covariance, name="JOINT_COVMAT"))
    if data.cells is not None:
        hdus += _cell_tables(data.cells)
    return hdus + _survey_tables(data.survey)


def _cell_tables(cells: Cells) -> list[fits.BinTableHDU]:
    counts = table(
        "CELLS",
        {
            "PIXEL": cells.pixel,
            "COUNTS": cells.counts,
            "SHARE": cells.share,
            "KIND": cells.kind + 1,
        },
    )
    counts.header.update({"NSIDE": cells.nside, "ORDERING": "NESTED", "COORDSYS": "C"})
    geometry = table(
        "CELL_GEOMETRY",
        {
            "THETA_EDGES": np.tile(cells.theta_edges / ARCMIN, (len(cells.noise), 1)),
            "SEPARATIONS": cells.separations,
            "NOISE": cells.noise,
            "REDUNDANCY": cells.redundancy,
        },
    )
    geometry.columns["THETA_EDGES"].unit = "arcmin"
    return [counts, geometry]


def _survey_tables(survey: Survey) -> list[fits.BinTableHDU]:
    records = {
        "PATCHES": [survey.patches] if survey.patches else [],
        "TRENDS": list(survey.trends),
        "ABUNDANCES": list(survey.abundances),
        "DELTA": [survey.delta] if survey.delta else [],
        "SZ_DELTA": [survey.sz_delta] if survey.sz_delta else [],
    }
    hdus = [records_table(name, rows) for name, rows in records.items() if rows]  # type: ignore[arg-type]
    if survey.slice_areas:
        hdus.append(table("SLICE_AREAS", {"AREA": np.array(survey.slice_areas) / SQUARE_DEGREE}))
    return hdus
