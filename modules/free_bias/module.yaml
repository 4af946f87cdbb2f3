name: free_bias
version: 0.3.0
purpose: One free bias per sample
url: ''
interface: clustercal_free_bias.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Baxter et al. 2016, Constraining the Mass-Richness Relationship of redMaPPer Clusters with Angular Clustering
assumptions:
- Linear bias
explanation: Gathers the free biases into one vector, as for Table 2 of Baxter et al.
params: {}
inputs:
  cluster_bias:
    b_zI_rJ:
      meaning: Free bias of slice I and richness bin J, from 1; b_zI_rJ_sK if samples are split
      type: real
outputs:
  cluster_bias:
    bias:
      meaning: Linear bias of each sample, in the data vector's order
      type: real 1d
