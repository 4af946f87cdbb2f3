"""Counts of clusters in equal-area cells on the sky."""
