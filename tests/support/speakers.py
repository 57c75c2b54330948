"""Speaker IDs of the evaluation corpus that tests and benchmarks share."""

# Speakers of the training split that are excluded from training, and reserved for tuning and tests.
TUNING_SPEAKERS = {"1088", "19", "4088", "5652", "26", "27", "4406", "8226"}
