"""One file or folder for each statistic, with the projections that several of them share."""

# `DataSet` holds each folder's record, and the records need `data.samples`. So `data` comes first.
import clustercal.data  # noqa: F401
