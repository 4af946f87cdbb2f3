name: wtheta_like
version: 0.3.0
purpose: Likelihood of the measured w(theta)
url: ''
interface: clustercal_wtheta_like.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Baxter et al. 2016, Constraining the Mass-Richness Relationship of redMaPPer Clusters with Angular Clustering
- Hartlap et al. 2007
- Sellentin & Heavens 2016
- Percival et al. 2022
assumptions:
- The covariance does not depend on the parameters
explanation: Applies the biases to the matter terms and compares with the data. Cuts keep the bins that
  lie wholly within them. Samples count from 1, richness fastest, and a pair may be named in either order.
  The option angle_range_I_J gives the smallest and largest angle for samples I and J.
params:
  covariance:
    meaning: analytic (the default) or jackknife
    type: str
    default: null
  correction:
    meaning: 'For the jackknife''s noise: hartlap (the default), sellentin, percival or none. Setting
      it selects the jackknife'
    type: str
    default: null
  theta_min:
    meaning: In arcmin; one value, or one per slice. Unset, it is 5 physical Mpc/h
    type: real 1d
    default: []
  theta_max:
    meaning: In arcmin; one value, or one per slice
    type: real 1d
    default:
    - .inf
  cut_pairs:
    meaning: Pairs of samples to leave out, such as 1,1 1,2
    type: str
    default: ''
inputs:
  selection_bias:
    boost:
      meaning: 'Fraction that selection adds to the bias of long modes, at the pivot (optional: 0)'
      type: real
    depth:
      meaning: 'Half-length of the finder''s kernel, in comoving Mpc/h (optional: 180)'
      type: real
    richness_slope:
      meaning: 'Power of richness in the boost (optional: 0)'
      type: real
    z_slope:
      meaning: 'Power of 1 + z in the boost (optional: 0)'
      type: real
    depth_z_slope:
      meaning: 'Power of 1 + z in the depth (optional: 0)'
      type: real
    tidal:
      meaning: 'Response to the tide along the line of sight, at the pivot; negative if the finder favours
        halos that are stretched along it (optional: 0)'
      type: real
    tidal_richness_slope:
      meaning: 'Power of richness in that response (optional: 0)'
      type: real
    coupling:
      meaning: 'Rise of the correlation per unit of the overdensity that selection adds; from N-body cones
        (optional: 2.7)'
      type: real
    centre_bias:
      meaning: 'What wrong centres add to ln b of the clusters that are placed by spectra, per unit boost
        (optional: 0)'
      type: real
    local_richness_slope:
      meaning: 'Slope with ln(richness) of what selection adds to ln b on all scales, per unit boost (optional:
        0)'
      type: real
    local_z_slope:
      meaning: 'The same with ln(1 + z) (optional: 0)'
      type: real
    percolation:
      meaning: 'Fraction of bias lost per unit boost, as neighbours share galaxies; from N-body cones
        (optional: 0.135)'
      type: real
  halo_bias:
    small_scale:
      meaning: 'Fractional error of the halos'' correlation at 8 Mpc/h, which falls as 1 / r^2 (optional:
        0)'
      type: real
  photoz:
    pull:
      meaning: 'Shift of a photo-z towards the matter in the finder''s kernel, over its first moment (optional:
        0)'
      type: real
  matter_w:
    terms:
      meaning: From the matter_w module
      type: real 1d
  cluster_bias:
    bias:
      meaning: From any bias module
      type: real 1d
    row_factors:
      meaning: 'Optional: factors on the first sample''s bias in every row, then on the second''s'
      type: real 1d
outputs:
  likelihoods:
    wtheta_like:
      meaning: ln L, up to a constant
      type: real
  data_vector:
    wtheta_theory:
      meaning: The model, for the rows kept
      type: real 1d
    wtheta_chi2:
      meaning: Chi-squared, with Hartlap's factor
      type: real
    wtheta_data:
      meaning: The data; test and fisher samplers only
      type: real 1d
    wtheta_inverse_covariance:
      meaning: Test and fisher samplers only
      type: real 2d
    wtheta_kept:
      meaning: 1 for each row that the cuts keep; test and fisher samplers only
      type: real 1d
