extends: live
description: What `shifted` means for enroll, live and pipe. Your secret warp and its guard, with 24 ms of latency
enrolment:
  steps: 50
  warp: 0.22
  min_pesq: 3.8
  noise_cost: 0.5
