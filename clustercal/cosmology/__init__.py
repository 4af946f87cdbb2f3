"""Cosmological parameters, distances and power spectra, from CAMB or its surrogate."""
