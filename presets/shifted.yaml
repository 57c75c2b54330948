extends: max
description: A secret change of timbre, for held-out encoders. Uses your shifted guard if you have enrolled one
optimiser:
  formants: secret
  words: 60
  costs:
    loudness: 1.5
    envelope: 3
