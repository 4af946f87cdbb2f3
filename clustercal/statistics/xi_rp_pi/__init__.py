"""xi(R, pi): the correlation in bins of transverse and line-of-sight separation."""
