"""One file for each statistic: its prediction and its analytic covariance."""
