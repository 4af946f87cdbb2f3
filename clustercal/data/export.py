"""Export a data vector as SACC, the format of LSST DESC."""

from pathlib import Path

from clustercal.arrays import ARCMIN
from clustercal.data.contents import DataSet
from clustercal.data.writing import nz, nz_edges
from clustercal.files import atomic_path


def write_sacc(path: str | Path, data: DataSet) -> None:
    """Write the fitted rows in order, the covariance that fits use, and each sample's n(z)."""
    import sacc

    result, rows, edges = sacc.Sacc(), data.wtheta.for_fitting(), nz_edges(data.samples)
    for sample in data.samples:
        limits = zip(
            ("z_min", "z_max", "richness_min", "richness_max"),
            (*sample.z_range, *sample.richness_range),
            strict=True,
        )
        result.add_tracer(
            "NZ",
            sample.name,
            (edges[:-1] + edges[1:]) / 2,
            nz(sample, edges),
            quantity="cluster_density",
            metadata={"count": sample.count}
            | {key: float(value) for key, value in limits if value < float("inf")},
        )
    for k, theta in enumerate(rows.theta):
        result.add_data_point(
            "cluster_density_xi",
            (data.samples[rows.first[k]].name, data.samples[rows.second[k]].name),
            rows.w[k],
            theta=theta / ARCMIN,
            theta_min=rows.theta_min[k] / ARCMIN,
            theta_max=rows.theta_max[k] / ARCMIN,
            npair=rows.pairs[k],
        )
    result.add_covariance(rows.covariance)
    result.metadata.update(covariance_method=rows.covariance_method, jackknife_patches=rows.patches)
    with atomic_path(path) as scratch:
        result.save_fits(str(scratch), overwrite=True)
