description: VoicePrivacy baseline B2, for comparison. Needs no model, and anonymizes weakly
mcadams: [0.5, 0.9]
speaker: random
