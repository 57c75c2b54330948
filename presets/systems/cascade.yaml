description: Whisper's transcript, synthesized with the original timing and pitch contour. Needs espeak-ng
bottleneck:
  model:
    repository: facebook/wav2vec2-base-960h
    revision: 22aad52d435eb6dbaf354bdad9b0da84ce7d6156
  layers: [8]
  width: 192
  blocks: 4
weights: features.safetensors
pitch: true
recogniser:
  repository: openai/whisper-base
  revision: e37978b90ca9030d5170a5c07aadb050351a65bb
