"""Processes, threads, compute devices, model downloads and atomic files."""
