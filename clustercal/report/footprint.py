"""The figure of the footprint: clusters over randoms, on an equal-area map."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import FuncFormatter, MaxNLocator

from clustercal.arrays import ARCMIN, FloatArray
from clustercal.catalogs.healpix import SkyMap, centre_of
from clustercal.data import Patches, Survey
from clustercal.data.survey import DensityMaps
from clustercal.report.figures import panels
from clustercal.report.page import Plot
from clustercal.statistics.cells import cell_width

_WIDTH = 7.5  # inches
_MOST_DOTS = 30_000


def footprint_plot(survey: Survey) -> list[Plot]:
    """Draw the footprint, as far as the data vector records it."""
    if survey.maps:
        return [_maps_plot(survey.maps)]
    return [_patches_plot(survey.patches)] if survey.patches else []


def _maps_plot(maps: DensityMaps) -> Plot:
    width = cell_width(maps.nside)
    figure, axes, ra, dec = _sky(*centre_of(maps.nside, maps.pixel), 2 * width)
    randoms = SkyMap(maps.nside, maps.pixel, np.where(maps.randoms > 0, maps.randoms, np.nan))
    density = randoms.at(ra.ravel(), dec.ravel()).reshape(ra.shape)
    image = _show(axes, density, cmap="YlOrBr", vmin=0, vmax=3)
    figure.colorbar(
        image, label="randoms / typical", boundaries=np.linspace(0, 1.6, 33), ticks=[0, 0.5, 1, 1.5]
    )
    caption = f"The randoms, in pixels {np.degrees(width):.2g}° wide."
    if maps.clusters is not None:
        rng, pixels = np.random.default_rng(1), np.arange(len(maps.pixel))
        shown = rng.binomial(maps.clusters, min(_MOST_DOTS / maps.clusters.sum(), 1))
        x, y = randoms.scatter(np.repeat(pixels, shown), rng)
        x = ra.min() + (x - ra.min()) % (2 * np.pi)
        size = float(np.clip(8000 / shown.sum(), 0.2, 4))
        axes.scatter(np.degrees(x), np.sin(y), size, "black", linewidths=0, rasterized=True)
        caption += (
            " Each dot is a cluster, placed at random within its pixel. A wide patch of colour "
            "with no dots is a fault in the mask."
        )
    centres = np.degrees(centre_of(maps.nside, maps.pixel))
    columns = {"ra_deg": centres[0], "dec_deg": centres[1], "randoms": maps.randoms}
    columns |= {} if maps.clusters is None else {"clusters": maps.clusters}
    return Plot("footprint", caption, figure, {"pixels": columns})


def _patches_plot(patches: Patches) -> Plot:
    from scipy.spatial import KDTree

    def directions(ra: FloatArray, dec: FloatArray) -> FloatArray:
        return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], axis=-1)

    figure, axes, ra, dec = _sky(patches.ra, patches.dec, 1.5 * patches.size)
    distance, patch = KDTree(directions(patches.ra, patches.dec)).query(
        directions(ra, dec), distance_upper_bound=0.8 * patches.size
    )
    shades = np.random.default_rng(1).random(len(patches.ra) + 1)[patch]
    _show(axes, np.where(np.isfinite(distance), shades, np.nan), cmap="tab20")
    caption = (
        f"The footprint as its {len(patches.ra)} jackknife patches, about "
        f"{patches.size / ARCMIN:.0f}′ wide. They are drawn from their centres, so holes and edges "
        "are approximate."
    )
    columns = {"ra_deg": np.degrees(patches.ra), "dec_deg": np.degrees(patches.dec)}
    return Plot("footprint", caption, figure, {"patches": columns})


def _sky(
    ra: FloatArray, dec: FloatArray, pad: float
) -> tuple[Figure, Axes, FloatArray, FloatArray]:
    """Return axes that hold some positions, and the RA and Dec of a grid that fills them."""
    # The map is cut in the widest gap, so that a footprint across RA = 0 stays whole.
    ra = np.sort(ra)
    gaps = np.diff(ra, append=ra[0] + 2 * np.pi)
    west = ra[gaps.argmax()] + gaps.max()
    ra_pad = min(pad / np.cos(np.abs(dec).max()), gaps.max() / 2)
    x = np.linspace(west - ra_pad, west + 2 * np.pi - gaps.max() + ra_pad, 1000)
    reach = np.clip([dec.min() - pad, dec.max() + pad], -np.pi / 2, np.pi / 2)
    y = np.linspace(np.sin(reach[0]), np.sin(reach[1]), 400)
    height = float(np.clip(_WIDTH * np.ptp(y) / np.ptp(x), 2.8, 5))
    figure, [axes] = panels(1, size=(_WIDTH, height))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value % 360:g}"))
    axes.xaxis.set_major_locator(MaxNLocator(8, steps=(1, 1.5, 3, 6, 10)))
    ticks = axes.yaxis.get_major_locator().tick_values(*np.degrees(reach))
    ticks = [tick for tick in ticks if reach[0] <= np.radians(tick) <= reach[1]]
    axes.set_yticks(np.sin(np.radians(ticks)), [f"{tick:g}".replace("-", "−") for tick in ticks])
    axes.set(xlabel="RA [degrees]", ylabel="Dec [degrees]")
    axes.set(xlim=np.degrees(x[[-1, 0]]), ylim=y[[0, -1]])
    return figure, axes, *np.meshgrid(x, np.arcsin(y))


def _show(axes: Axes, values: FloatArray, **style: Any) -> AxesImage:
    east, west = axes.get_xlim()
    extent = (west, east, *axes.get_ylim())
    return axes.imshow(
        values, origin="lower", extent=extent, aspect="auto", interpolation="none", **style
    )
