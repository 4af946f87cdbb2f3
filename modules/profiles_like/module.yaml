name: profiles_like
version: 0.3.0
purpose: Likelihood of stacked lensing profiles
url: ''
interface: clustercal_profiles_like.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- McClintock et al. 2019, MNRAS 482, 1352
- Duffy et al. 2008, MNRAS 390, L64
assumptions:
- Each halo has the greater of an NFW profile and its bias times Halofit
- Errors are Gaussian, and independent of the other probes
explanation: Compares DeltaSigma with the data vector's stacks, allowing for miscentring, boost factors,
  reduced shear, selection and the cosmology that the measurement assumed.
params:
  r_min:
    meaning: 'Bins that start below this are left out, in physical Mpc: one, or one for each stack. inf
      leaves a stack out'
    type: real 1d
    default:
    - 0.2
  r_max:
    meaning: Bins that end beyond this are left out, likewise
    type: real 1d
    default:
    - 30.0
  richness_min:
    meaning: Stacks that start below this are left out; unset, 20 for a count of galaxies
    type: str
    default: null
  richness_radius:
    meaning: 'The radius that scales the offsets: physical, as redMaPPer''s is, or comoving, as in the
      code of McClintock et al.'
    type: str
    default: physical
  profile:
    meaning: 'The matter about a halo: nfw, splashback, or my.py:function'
    type: str
    default: nfw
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
  lensing:
    concentration:
      meaning: 'Concentration over that of Duffy et al. (2008) (optional: 1)'
      type: real
    concentration_slope:
      meaning: 'Power of M / 2e14 Msun/h in that factor (optional: 0)'
      type: real
    f_mis:
      meaning: 'Fraction of clusters with a wrong centre (optional: 0)'
      type: real
    tau_mis:
      meaning: 'Scale of their offsets, over (richness / 100)^0.2 Mpc/h (optional: 0.17)'
      type: real
    m:
      meaning: 'Multiplicative error of the profiles, from shear and photo-z (optional: 0)'
      type: real
    transition:
      meaning: 'Radius within which the selection boost fades, in comoving Mpc/h (optional: 1.5)'
      type: real
    transition_slope:
      meaning: 'Power of radius with which it fades (optional: 2)'
      type: real
    two_halo_tilt:
      meaning: 'Power of 10 Mpc/h over r in the boost outside that (optional: 0)'
      type: real
    own_boost:
      meaning: 'Selection''s boost of the halo''s own profile, over its boost on large scales, at the
        pivot (optional: 0)'
      type: real
    own_boost_richness_slope:
      meaning: 'Its slope with ln(richness) (optional: 0)'
      type: real
    own_boost_z_slope:
      meaning: 'Its slope with ln(1 + z) (optional: 0)'
      type: real
    m_I:
      meaning: 'Shear bias of source bin I, from 1, beyond the measurement''s [shear] m (optional: 0)'
      type: real
    dz_I:
      meaning: 'True redshifts of source bin I, less those that the measurement took (optional: 0)'
      type: real
  selection_bias:
    unclustered:
      meaning: 'Share of entries that do not cluster: false clusters, and photo-z outliers (optional:
        0)'
      type: real
    false_share:
      meaning: 'Share of those that are false. The rest are photo-z outliers, which are counted and do
        lens (optional: 1)'
      type: real
    boost:
      meaning: 'Fraction that selection adds to the bias of long modes, at the pivot (optional: 0)'
      type: real
    richness_slope:
      meaning: 'Power of richness in the boost (optional: 0)'
      type: real
    z_slope:
      meaning: 'Power of 1 + z in the boost (optional: 0)'
      type: real
    tidal:
      meaning: 'Response to the tide along the line of sight, at the pivot; negative if the finder favours
        halos that are stretched along it (optional: 0)'
      type: real
    tidal_richness_slope:
      meaning: 'Power of richness in that response (optional: 0)'
      type: real
  cluster_stacks:
    mass:
      meaning: From mass_richness or richness_mass
      type: real 1d
    scatter:
      meaning: From mass_richness or richness_mass
      type: real 1d
    bias:
      meaning: From mass_richness or richness_mass
      type: real 1d
outputs:
  likelihoods:
    profiles_like:
      meaning: ln L, up to a constant
      type: real
  data_vector:
    profiles_theory:
      meaning: DeltaSigma in the rows kept, in Msun/pc^2, as measured
      type: real 1d
    profiles_chi2:
      meaning: Chi-squared
      type: real
    profiles_data:
      meaning: The data; test and fisher samplers only
      type: real 1d
    profiles_inverse_covariance:
      meaning: Test and fisher samplers only
      type: real 2d
    profiles_kept:
      meaning: 1 for each row that is fitted; test and fisher samplers only
      type: real 1d
