"""A brute-force twin of the analytic covariance: many log-normal skies on a few thousand pixels."""

import healpy
import numpy as np

from clustercal.arrays import SQUARE_DEGREE
from clustercal.statistics.wtheta.covariance import (
    Sampling,
    blank_rows,
    cap_area,
    plan_covariance,
    wtheta_covariance,
)


def cap_pixels(square_degrees, nside):
    radius = 2 * np.arcsin(np.sqrt(square_degrees * SQUARE_DEGREE / (4 * np.pi)))
    return np.array(healpy.pix2vec(nside, healpy.query_disc(nside, [1, 0, 0], radius))).T


def compare(rings, bias, count, pixels, nside, edges, skies):
    """Return the analytic covariance, that of the skies, and the share of pairs in the survey."""
    rng, n = np.random.default_rng(1), len(pixels)
    angle = np.arccos(np.clip(pixels @ pixels.T, -1, 1))
    w, pixel_area = (
        rings.wtheta(np.full(len(rings.slices), bias))[0, 0],
        healpy.nside2pixarea(nside),
    )
    between = np.interp(angle, (rings.edges[1:] + rings.edges[:-1]) / 2, w)
    own_share = np.diff(np.minimum(cap_area(rings.edges) / pixel_area, 1))
    np.fill_diagonal(between, w @ own_share)
    gaussian = np.log1p(between)
    field = rng.normal(size=(skies, n)) @ np.linalg.cholesky(gaussian).T
    counts = rng.poisson(count / n * np.exp(field - gaussian[0, 0] / 2))
    contrast = (counts / counts.mean(axis=1, keepdims=True) - 1).astype(np.float32)

    label = np.searchsorted(edges, angle).astype(np.int8) - 1
    masks = ((label == i).astype(np.float32) for i in range(len(edges) - 1))
    estimates = [np.vecdot(contrast @ mask, contrast) / mask.sum() for mask in masks]
    share = np.array([np.mean(label == i) for i in range(len(edges) - 1)])

    rows = blank_rows([(0, 0)], edges)
    area = n * pixel_area
    kept = share * area / rows.solid_angle
    sampling = Sampling(np.eye(len(rings.slices)) * area / count, np.full(len(kept), area), kept)
    analytic = wtheta_covariance(
        plan_covariance(rings, rows, sampling), np.full(len(rings.slices), bias)
    )
    return analytic, np.cov(estimates), kept
