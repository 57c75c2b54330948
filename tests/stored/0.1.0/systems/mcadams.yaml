description: VoicePrivacy's baseline B2, for comparison. It needs no model, and hides
  little
pitch: false
speaker: random
mcadams:
- 0.5
- 0.9
