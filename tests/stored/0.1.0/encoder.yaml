front_end:
  kind: fbank
  scale: 32768
  bins: 24
  window: hamming
  subtract_mean: true
  bins_first: true
  standardise: false
  channel_axis: false
output: embs
trims_silence: false
window_s: 2
calibration: {stranger: 0.12, threshold: 0.35, basis: my own trials}
