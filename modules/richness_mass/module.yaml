name: richness_mass
version: 0.3.0
purpose: Counts, mean masses and biases from a forward model of richness
url: ''
interface: clustercal_richness_mass.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Tinker et al. 2008
- Tinker et al. 2010
- To & Krause 2021
- Castro et al. 2023 and 2024, with halo_bias = castro24
assumptions:
- Richness is log-normal at fixed mass, with intrinsic and Poisson scatter
- The catalogue is pure and complete
- Masses are M200m
explanation: Sums the halo mass function over the chance that a halo is observed in each sample, photo-z
  scatter included. If [clustercal] lensing_file is set, it also gives the mean masses in the bins of
  that table.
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
  mass_function:
    meaning: 'n(M200m): tinker08, tinker10 or my.py:function'
    type: str
    default: tinker08
  richness_model:
    meaning: 'P(richness | M): lognormal, projected, occupation, occupation_sdss, occupation_des_y1 or
      my.py:function. Data with [selection] noise bring their own'
    type: str
    default: lognormal
  kernel_file:
    meaning: 'With occupation: a table of a projection kernel'
    type: str
    default: ''
  photoz_unbiased_at:
    meaning: 'Where the photo-z error has zero mean: at fixed observed redshift, or true_z'
    type: str
    default: observed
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
  richness_mass:
    ln_richness:
      meaning: 'Mean of ln(richness) at 5e14 Msun/h and z = 0.45 (other observables: in pivot / 35)'
      type: real
    mass_slope:
      meaning: Its slope with ln M
      type: real
    z_slope:
      meaning: Its slope with ln(1 + z)
      type: real
    scatter:
      meaning: Intrinsic scatter in ln(richness) at fixed mass
      type: real
    boost_variance:
      meaning: 'Variance that projections add to ln(richness) at fixed mass, per unit of the boost (optional:
        0)'
      type: real
    scatter_z_slope:
      meaning: 'Power of (1 + z) / 1.45 in the scatter (optional: 0)'
      type: real
    poisson:
      meaning: 'Factor on the Poisson variance, which is larger in poor halos (optional: 1)'
      type: real
    tail:
      meaning: 'Share of halos whose richness gains that of another in projection, per unit of the boost
        (optional: 0)'
      type: real
    missed:
      meaning: 'Galaxies that the finder misses or subtracts in every halo, per unit of the boost (optional:
        0)'
      type: real
  occupation:
    log10_m1:
      meaning: log10 of the mass with one satellite, in Msun/h
      type: real
    log10_m1_over_min:
      meaning: log10 of that over the least mass with a central
      type: real
    alpha:
      meaning: Power of mass in the number of satellites
      type: real
    z_slope:
      meaning: Power of (1 + z) / 1.45 in that number
      type: real
    scatter:
      meaning: Gaussian scatter over that number, beside the Poisson scatter
      type: real
  planck_sz:
    one_minus_b:
      meaning: The mass in the relation, over the true M500c
      type: real
    log10_y_star:
      meaning: log10 of D_A^2 Y_500 at 6e14 Msun, in 1e-4 Mpc^2
      type: real
    alpha:
      meaning: Power of mass in Y_500
      type: real
    beta:
      meaning: Power of E(z) in Y_500
      type: real
    scatter:
      meaning: Intrinsic scatter in ln Y_500
      type: real
  spt_sz:
    one_minus_b:
      meaning: The mass in the relation, over the true M500c
      type: real
    a:
      meaning: zeta at 3e14 Msun/h and z = 0.6
      type: real
    b:
      meaning: Power of mass in zeta
      type: real
    c:
      meaning: Power of E(z) in zeta
      type: real
    scatter:
      meaning: Intrinsic scatter in ln zeta
      type: real
  selection_bias:
    b0:
      meaning: 'Factor on the bias of halos of 5e14 Msun/h (optional: 1)'
      type: real
    mass_slope:
      meaning: 'Power of mass in that factor (optional: 0)'
      type: real
    excess:
      meaning: 'Amount added to b0 at zero separation (optional: 0)'
      type: real
    r0:
      meaning: 'Separation over which the excess falls by e, in comoving Mpc/h (optional: 30)'
      type: real
    incompleteness:
      meaning: 'Share of halos of 2e14 Msun/h that the finder merges into others, per unit of the boost
        (optional: 0)'
      type: real
    unclustered:
      meaning: 'Share of entries that do not cluster: false clusters, and photo-z outliers (optional:
        0)'
      type: real
    false_share:
      meaning: 'Share of those that are false. The rest are photo-z outliers, which are counted and do
        lens (optional: 1)'
      type: real
  halo_bias:
    b_scaling:
      meaning: 'Fractional error of b(M) (optional: 0)'
      type: real
  mass_function:
    scaling:
      meaning: 'Fractional error of the mass function (optional: 0)'
      type: real
    slope:
      meaning: 'Change of `scaling` with log10 M (optional: 0)'
      type: real
    log10_pivot:
      meaning: 'log10 of the mass at which `scaling` holds, in Msun/h (optional: 13.8124)'
      type: real
    log10_baryon_mass:
      meaning: 'log10 of the mass, in Msun/h, of halos that have lost half their gas; 12 is as good as
        none (optional: 0)'
      type: real
  cluster_bias:
    b_zI_rJ:
      meaning: Free bias of slice I and richness bin J, from 1; b_zI_rJ_sK if samples are split
      type: real
outputs:
  cluster_counts:
    density:
      meaning: Clusters per steradian in each sample, in the data vector's order
      type: real 1d
  cluster_bias:
    bias:
      meaning: Large-scale bias of each sample, selection bias included
      type: real 1d
    row_factors:
      meaning: 'With excess: factors on the first sample''s bias in every row, then on the second''s'
      type: real 1d
  cluster_mass:
    mean:
      meaning: Mean M200m of each sample, in Msun
      type: real 1d
    lensing:
      meaning: 'With a lensing file: mean M200m in each of its rows, in Msun/h'
      type: real 1d
    ln_a:
      meaning: ln of the mean M200m in Msun at the pivot
      type: real
  cosmological_parameters:
    s_8:
      meaning: sigma_8 (omega_m / 0.3)^0.5, if the values file has sigma_8
      type: real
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
