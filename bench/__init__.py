"""Benchmarks, training recipes and paper reproductions. Run each as `python -m bench.NAME` in the repository root.

Scripts read the corpus from `STREAMGUARD_CORPUS`, and write caches and checkpoints to out/ in the working directory.
Every script has a smoke run in tests/bench/.
"""
