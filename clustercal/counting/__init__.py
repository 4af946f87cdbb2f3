"""Samples, patches, pair counts, the estimator and its covariance."""
