description: Speech as it is spoken, through your own guard, 16 ms late
encoders:
- ge2e
- campplus
shaping:
  hop_ms: 8.0
  bands: 40
  max_gain_db: 10.0
  margin_db: 1.0
  max_strength: 1.4
enrolment:
  steps: 500
  learning_rate: 0.005
  aim: -1.0
  safe: -0.3
  colour_cost: 0.02
  costs:
    loudness: 1.4
    band_bark: 0.45
    envelope: 0.03
    crowding: 0.0
