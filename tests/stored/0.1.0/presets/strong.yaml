description: May be heard, and is slow. For speech that will pass through calls, denoisers
  or telephones
encoders:
- ge2e
- campplus
- resnet34
- ecapa
- wavlm
shaping:
  hop_ms: 16.0
  bands: 40
  max_gain_db: 10.0
  margin_db: 1.0
  max_strength: 1.0
optimiser:
  steps: 24
  retries: 4
  aim: -1.0
  safe: 0.2
  telephone: 0.3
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
    loudness: 0.9
    band_bark: 0.45
    envelope: 0.3
    crowding: 1.5
