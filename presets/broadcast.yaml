extends: balanced
description: The optimizer on a stream, with under 4 s of latency. Needs no profile
optimiser:
  steps: 12  # At most. A slower computer takes fewer.
  retries: 1
  contrast:
    ge2e: 0  # This preset has not been evaluated with the speaker subspace loss.
streaming:
  chunk_s: 2
  work_s: 1.7
