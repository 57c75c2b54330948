description: Real-time protection by your enrolled guard, with 16 ms of latency
encoders: [ge2e, campplus]
shaping:
  hop_ms: 8
  bands: 40
  max_gain_db: 10
  margin_db: 1
  max_strength: 1.4
enrolment:
  steps: 60
  learning_rate: 0.012
  aim: -1
  safe: -0.3
  extra_margin_db: 6
  target_pesq: 4
  min_pesq: 3.75
  stand_ins: 0.3
  single_target_surrogate_weight: 1.5
  contrast:
    ge2e: 0.1
  colour_cost: 0.01
  noise_cost: 0.05
  disturbance: 0.6
  costs:
    loudness: 0.14
    band_bark: 0.45
    envelope: 0.01
    crowding: 0
