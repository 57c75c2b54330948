description: For most recordings. Robust to codecs, editing and mastering
encoders: [ge2e, campplus]
shaping:
  hop_ms: 16
  bands: 40
  max_gain_db: 8
  margin_db: -1
optimiser:
  steps: 10
  inner_steps: 2
  momentum: 0
  damping: 0.15
  warm_start_db: 1.5
  min_snr_db: 32
  retries: 4
  aim: -1.8
  safe: 0.6
  telephone: 0.1
  words: 25
  weights:
    ge2e: 0.7  # On concatenated clips, GE2E's score falls sooner than CAM++'s.
  contrast:
    ge2e: 1
  single_target:
    max_ge2e_inner_steps: 1
    quality_weight: 0.6
  costs:
    loudness: 2.4
    band_bark: 0.25
    envelope: 0.05
    crowding: 3.6
