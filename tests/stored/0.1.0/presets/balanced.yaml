description: For most recordings. Holds through codecs, editing and mastering
encoders:
- ge2e
- campplus
shaping:
  hop_ms: 16.0
  bands: 40
  max_gain_db: 8.0
  margin_db: -1.0
  max_strength: 1.0
optimiser:
  steps: 22
  retries: 4
  aim: -1.8
  safe: 0.6
  telephone: 0.1
  words: 20.0
  weights:
    ge2e: 0.8
  contrast:
    ge2e: 1.0
  rate: 1.0
  damping: 0.3
  stand_ins: 0.0
  formants: 1.0
  costs:
    loudness: 2.3
    band_bark: 0.25
    envelope: 0.05
    crowding: 4.8
