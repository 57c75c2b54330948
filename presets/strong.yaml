extends: balanced
description: May be audible, and is slow. For speech that will pass through calls, denoisers or telephones
encoders: [ge2e, campplus, resnet34, ecapa, wavlm]
shaping:
  max_gain_db: 10
  margin_db: 1
optimiser:
  steps: 24
  inner_steps: 1
  momentum: 0.6
  warm_start_db: 0
  min_snr_db: 25
  early_stop: -3
  single_target:
    quality_weight: 1
  damping: 0.3
  aim: -1
  safe: 0.2
  telephone: 0.3
  words: 0
  weights:
    ge2e: 1
  contrast:
    ge2e: 0  # This preset has not been evaluated with the speaker subspace loss.
  costs:
    loudness: 0.9
    band_bark: 0.45
    envelope: 0.3
    crowding: 1.5
