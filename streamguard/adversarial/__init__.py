"""The attack on speaker encoders: per-chunk optimization of band gains, and training of the guard that predicts them.

`optimizer.optimize_chunks` is the entry point for files: it runs the steps of a `gain_optimizer.GainOptimizer` on the
`packed_batch` of several `chunk_state`s. `guard_trainer.GuardTrainer` is the entry point for streams. Both apply the
gains with `differentiable_shaper`, pass the result through `transforms.eot`, and minimize `losses.speaker` (the cosine
score against the speaker) plus `losses.perceptual`, which `losses.guard_distortion` extends for guards.
"""
