"""One file or folder for each statistic, with the projections that several of them share."""
