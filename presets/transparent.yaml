extends: balanced
description: The smallest perturbation. For recordings that are distributed without further processing
shaping:
  max_gain_db: 7
optimiser:
  steps: 22
  inner_steps: 1
  momentum: 0.6
  warm_start_db: 0
  min_snr_db: 25
  early_stop: -3
  single_target:
    quality_weight: 1
  damping: 0.3
  aim: -0.3
  safe: 0.75
  telephone: 0
  words: 0
  weights:
    ge2e: 1
  contrast:
    ge2e: 0  # This preset has not been evaluated with the speaker subspace loss.
  costs:
    loudness: 7
    band_bark: 0.25
    envelope: 1.5
    crowding: 6
