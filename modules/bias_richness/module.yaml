name: bias_richness
version: 0.3.0
purpose: Bias as a power law in richness and redshift
url: ''
interface: clustercal_bias_richness.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Baxter et al. 2016, Constraining the Mass-Richness Relationship of redMaPPer Clusters with Angular Clustering
assumptions:
- Linear bias
explanation: Averages Eq. 10 of Baxter et al. over the clusters of each sample (Eq. 11).
params:
  free_below:
    meaning: Bins that start below this get a free bias; unset, 20 for a count of galaxies
    type: str
    default: null
inputs:
  bias_richness:
    a:
      meaning: Bias at the data's pivot
      type: real
    alpha:
      meaning: Slope of ln b with ln(richness)
      type: real
    beta:
      meaning: Slope of ln b with ln(1 + z)
      type: real
  cluster_bias:
    b_zI_rJ:
      meaning: Free bias of slice I and richness bin J, from 1; b_zI_rJ_sK if samples are split
      type: real
outputs:
  cluster_bias:
    bias:
      meaning: Linear bias of each sample, in the data vector's order
      type: real 1d
