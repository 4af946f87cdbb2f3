"""A data set as a CosmoSIS twopoint FITS file. docs/file_formats.md has the layout."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from astropy import units
from astropy.io import fits

from clustercal.arrays import ARCMIN, SQUARE_DEGREE, FloatArray
from clustercal.data.dataset import DataSet, check_datavector
from clustercal.data.records import (
    escape,
    get_text,
    put_text,
    read_fields,
    read_records,
    record_tables,
    table,
    unescape,
)
from clustercal.data.samples import Nodes, Sample, Tracer, Window
from clustercal.data.survey import Dropped, Survey
from clustercal.errors import InputError
from clustercal.statistics.cells import Cells
from clustercal.statistics.wtheta import Correlations, Jackknife
from clustercal.version import VERSION

FORMAT_VERSION = 3
NZ_STEP = 0.001
# The fields that this file lays out by hand. All others go through `record_tables`.
_LAID_OUT = {
    DataSet: {"samples", "wtheta", "config", "origin", "truth", "cells", "survey"}
    | {"cross_slices", "cross_covariance"},
    Survey: {"area", "area_error", "slice_areas", "split", "dropped", "notes"},
    Sample: {"slice_index", "richness_index", "z_range", "richness_range", "count", "nodes"}
    | {"window", "split_index", "split_range", "mean_weight"},
}


def to_hdus(data: DataSet) -> fits.HDUList:
    """Lay out a data set."""
    hdus = [
        *(_wtheta_hdus(data.wtheta) if data.wtheta else ()),
        _nz_table(data.samples),
        _samples_table(data.samples),
        *record_tables("NODES", [sample.nodes for sample in data.samples]),
        *record_tables("WINDOWS", [sample.window for sample in data.samples]),
        *record_tables("SAMPLE_FIELDS", data.samples, _LAID_OUT[Sample], "SAMPLE_"),
        *_optional_hdus(data),
        *record_tables("SURVEY", [data.survey], _LAID_OUT[Survey], prefix=""),
        *record_tables("DATASET", [data], _LAID_OUT[DataSet], prefix=""),
    ]
    return fits.HDUList([_primary(data, len(hdus)), *hdus])


def from_hdus(hdus: fits.HDUList, path: str | Path) -> DataSet:
    """Read what `to_hdus` laid out, now or in an earlier format. `path` starts error messages."""
    _check_format(hdus, path)
    data = _datavector(hdus)
    check_datavector(data, str(path))
    _check_nz(hdus["nz_cluster"].data, data, path)
    return data


def nz_edges(samples: Sequence[Tracer]) -> FloatArray:
    """Return a redshift grid from 0 that holds every window."""
    top = max(sample.window.support()[1] for sample in samples)
    return NZ_STEP * np.arange(int(top / NZ_STEP) + 3, dtype=np.float64)


def nz(sample: Tracer, edges: FloatArray) -> FloatArray:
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
    columns = {
        "BIN1": rows.first + 1,
        "BIN2": rows.second + 1,
        "ANGBIN": rows.angle_bin,
        "VALUE": rows.w,
        "ANG": rows.theta / ARCMIN,
        "ANGLEMIN": rows.theta_min / ARCMIN,
        "ANGLEMAX": rows.theta_max / ARCMIN,
        "NPAIRS": rows.pairs,
        "RANDOM_SHARE": rows.random_share,
        "ROUGH": rows.rough,
        "INFLUENCE": rows.influence,
    }
    hdu = table(name, {label: each for label, each in columns.items() if each is not None})
    for column in ("ANG", "ANGLEMIN", "ANGLEMAX"):
        hdu.columns[column].unit = "arcmin"
    hdu.header.update(_method_cards(rows.covariance_method, rows.patches))
    return hdu


def _method_cards(method: str, patches: int) -> dict[str, tuple[str | int, str]]:
    return {
        "COVMETH": (escape(method), "source of the covariance"),
        "NPATCH": (patches, "jackknife patches; 0 if the covariance is exact"),
    }


def _wtheta_hdus(rows: Correlations) -> list[fits.BinTableHDU | fits.ImageHDU]:
    covariance = fits.ImageHDU(rows.covariance, name="COVMAT")
    covariance.header.update({"COVDATA": True, "NAME_0": "wtheta", "STRT_0": 0})
    wtheta = _correlations_table("wtheta", rows)
    wtheta.header.update({"2PTDATA": True, "QUANT1": "GPR", "QUANT2": "GPR", "WINDOWS": "SAMPLE"})
    wtheta.header.update({"KERNEL_1": "nz_cluster", "KERNEL_2": "nz_cluster"})
    if rows.jackknife is None:
        return [covariance, wtheta]
    jackknife = fits.ImageHDU(rows.jackknife.covariance, name="JACKKNIFE_COVMAT")
    jackknife.header.update(_method_cards(rows.jackknife.method, rows.jackknife.patches))
    return [covariance, wtheta, jackknife]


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
    if data.cross_slices is not None:
        hdus.append(_correlations_table("CROSS_SLICES", data.cross_slices))
        hdus.append(fits.ImageHDU(data.cross_slices.covariance, name="CROSS_COVMAT"))
    if data.cross_covariance is not None:
        hdus.append(fits.ImageHDU(data.cross_covariance, name="JOINT_COVMAT"))
    if data.cells is not None:
        hdus += _cell_tables(data.cells)
    if areas := data.survey.slice_areas:
        hdus.append(table("SLICE_AREAS", {"AREA": np.array(areas) / SQUARE_DEGREE}))
    return hdus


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
    [others] = read_fields(hdus, "DATASET", DataSet, _LAID_OUT[DataSet], prefix="")
    return DataSet(
        **others,
        samples=_samples(hdus),
        wtheta=_wtheta(hdus) if "wtheta" in hdus else None,
        config=get_text(hdus[0].header, "CFG"),
        origin=get_text(hdus[0].header, "ORG"),
        truth={unescape(row["NAME"]): float(row["VALUE"]) for row in truth},
        cross_slices=_correlations(hdus["CROSS_SLICES"], hdus["CROSS_COVMAT"]) if crossed else None,
        cross_covariance=_floats(hdus["JOINT_COVMAT"].data) if "JOINT_COVMAT" in hdus else None,
        cells=_cells(hdus["CELLS"], hdus["CELL_GEOMETRY"].data) if "CELLS" in hdus else None,
        survey=_survey(hdus),
    )


def _wtheta(hdus: fits.HDUList) -> Correlations:
    rows = _correlations(hdus["wtheta"], hdus["COVMAT"])
    if "JACKKNIFE_COVMAT" in hdus:
        matrix, cards = _floats(hdus["JACKKNIFE_COVMAT"].data), hdus["JACKKNIFE_COVMAT"].header
        jackknife = Jackknife(matrix, unescape(cards["COVMETH"]), cards["NPATCH"])
        return replace(rows, jackknife=jackknife)
    # Version 1 had the jackknife in COVMAT, and NaN where the analytic covariance fails.
    if "ANALYTIC_COVMAT" in hdus:
        analytic = _floats(hdus["ANALYTIC_COVMAT"].data)
        return rows.with_analytic(analytic, np.isnan(np.diag(analytic)))
    return rows


def _floats(values: FloatArray) -> FloatArray:
    return np.array(values, dtype=np.float64)


def _correlations(hdu: fits.BinTableHDU, covariance: fits.ImageHDU) -> Correlations:
    def radians(name: str) -> FloatArray:
        return _floats(hdu.data[name]) * units.Unit(hdu.columns[name].unit).to(units.rad)

    labels = hdu.columns.names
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
        random_share=_floats(hdu.data["RANDOM_SHARE"]) if "RANDOM_SHARE" in labels else None,
        rough=np.array(hdu.data["ROUGH"], dtype=bool) if "ROUGH" in labels else None,
        influence=_floats(hdu.data["INFLUENCE"]) if "INFLUENCE" in labels else None,
    )


def _samples(hdus: fits.HDUList) -> tuple[Sample, ...]:
    rows, prefix = hdus["SAMPLES"].data, "SAMPLE_"
    nodes, windows = read_records(hdus, "NODES", Nodes), read_records(hdus, "WINDOWS", Window)
    others = read_fields(hdus, "SAMPLE_FIELDS", Sample, _LAID_OUT[Sample], prefix)
    others *= 1 if "SAMPLE_FIELDS" in hdus else len(rows)
    return tuple(
        Sample(
            **other,
            slice_index=int(row["Z_BIN"]) - 1,
            richness_index=int(row["RICHNESS_BIN"]) - 1,
            z_range=(float(row["Z_MIN"]), float(row["Z_MAX"])),
            richness_range=(float(row["RICHNESS_MIN"]), float(row["RICHNESS_MAX"])),
            count=row["COUNT"].item(),
            nodes=its_nodes,
            window=window,
            split_index=int(row["SPLIT_BIN"]) - 1 if row["SPLIT_BIN"] else None,
            split_range=(float(row["SPLIT_MIN"]), float(row["SPLIT_MAX"])),
            mean_weight=float(row["MEAN_WEIGHT"]),
        )
        for row, its_nodes, window, other in zip(rows, nodes, windows, others, strict=True)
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
    [others] = read_fields(hdus, "SURVEY", Survey, _LAID_OUT[Survey], prefix="")
    header = hdus[0].header
    areas = hdus["SLICE_AREAS"].data["AREA"] if "SLICE_AREAS" in hdus else []
    cuts = (line.split(" ", 1) for line in get_text(header, "CUT").splitlines())
    return Survey(
        **others,
        area=header["AREA"] * SQUARE_DEGREE if "AREA" in header else None,
        area_error=header.get("AREAERR", 0.0) * SQUARE_DEGREE,
        slice_areas=tuple(float(area) * SQUARE_DEGREE for area in areas),
        split=get_text(header, "SPL"),
        dropped=tuple(Dropped(int(count), reason) for count, reason in cuts),
        notes=tuple(get_text(header, "NOT").splitlines()),
    )
