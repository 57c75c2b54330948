description: Real-time pitch and formant shifts, randomized for each run. Needs no profile
encoders: [ge2e, campplus]
shaping:
  hop_ms: 8
  margin_db: 0
disguise:  # Ratios above 1, because a downward shift anonymizes less and is less intelligible.
  pitch: [1.3, 1.42]
  formants: [1.3, 1.38]
  colour_db: 4
