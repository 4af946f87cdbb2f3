name: mass_richness
version: 0.3.0
purpose: Bias from the mass-richness relation
url: ''
interface: clustercal_mass_richness.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Baxter et al. 2016, Constraining the Mass-Richness Relationship of redMaPPer Clusters with Angular Clustering
- Tinker et al. 2010
assumptions:
- Linear bias
- Masses are M200m in Msun, with no h
explanation: 'Eq. 38 of Baxter et al.: the halo bias averaged over a log-normal distribution of mass at
  fixed richness, with projections and assembly bias.'
params:
  free_below:
    meaning: Bins that start below this get a free bias; unset, 20 for a count of galaxies
    type: str
    default: null
  halo_bias:
    meaning: 'b(M): sheth01, tinker10, castro24, table or my.py:function'
    type: str
    default: tinker10
  halo_bias_file:
    meaning: 'With table: columns nu and bias, or mass_msun, z and bias'
    type: str
    default: ''
inputs:
  cosmological_parameters:
    omega_m:
      meaning: Matter density, neutrinos included
      type: real
    h0:
      meaning: Hubble constant over 100 km/s/Mpc
      type: real
    omega_b:
      meaning: Baryon density
      type: real
    n_s:
      meaning: Spectral index
      type: real
    a_s:
      meaning: Scalar amplitude at 0.05/Mpc; or give sigma_8
      type: real
    sigma_8:
      meaning: Amplitude of all matter today; or give a_s
      type: real
    mnu:
      meaning: 'Sum of the neutrinos'' masses, in eV (optional: 0.06)'
      type: real
    w:
      meaning: 'Dark energy''s equation of state today (optional: -1)'
      type: real
    wa:
      meaning: 'Its slope with 1 - a (optional: 0)'
      type: real
    nnu:
      meaning: 'Effective number of neutrinos (optional: 3.044)'
      type: real
    tau:
      meaning: 'Optical depth, which has no effect here (optional: 0.066)'
      type: real
    omega_k:
      meaning: 'Curvature, which must be 0 (optional: 0)'
      type: real
    num_massive_neutrinos:
      meaning: 'How many share mnu equally: 1, 2 or 3 (optional: 1)'
      type: real
  mass_richness:
    ln_a:
      meaning: ln of the mean M200m / Msun at the data's pivot
      type: real
    alpha:
      meaning: Slope of ln M with ln(richness)
      type: real
    beta:
      meaning: Slope of ln M with ln(1 + z)
      type: real
    sigma:
      meaning: Scatter in ln M at fixed richness, apart from `boost_variance`
      type: real
    skewness:
      meaning: 'Skewness of ln M at fixed richness (optional: 0)'
      type: real
    boost_variance:
      meaning: 'Variance that projections add to ln M at fixed richness, per unit of the boost (optional:
        0)'
      type: real
  projection:
    f:
      meaning: 'Fraction of clusters that are blends of two halos (optional: 0)'
      type: real
    q:
      meaning: 'The larger halo''s share of a blend''s richness (optional: 0.75)'
      type: real
    g:
      meaning: 'How much of the smaller halo''s mass counts (optional: 0.5)'
      type: real
  assembly_bias:
    mean_delta:
      meaning: 'Mean of the member concentration Delta at fixed mass (optional: 0)'
      type: real
    c1:
      meaning: 'Slope of bias with Delta (optional: 0)'
      type: real
  halo_bias:
    b_scaling:
      meaning: 'Fractional error of b(M) (optional: 0)'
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
  cluster_stacks:
    mass:
      meaning: Mean M200m of each lensing stack, in Msun, if the data have profiles
      type: real 1d
    scatter:
      meaning: Its scatter in ln M
      type: real 1d
    bias:
      meaning: Its mean bias
      type: real 1d
