description: The least change. For recordings that reach listeners as they are
encoders:
- ge2e
- campplus
shaping:
  hop_ms: 16.0
  bands: 40
  max_gain_db: 7.0
  margin_db: -1.0
  max_strength: 1.0
optimiser:
  steps: 22
  retries: 4
  aim: -0.3
  safe: 0.75
  telephone: 0.0
  words: 0.0
  weights:
    ge2e: 1.0
  contrast:
    ge2e: 0.0
  rate: 1.0
  damping: 0.3
  stand_ins: 0.0
  formants: 1.0
  costs:
    loudness: 7.0
    band_bark: 0.25
    envelope: 1.5
    crowding: 6.0
