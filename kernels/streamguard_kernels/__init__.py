"""Signal processing kernels compiled by numba. Kernels do not allocate: the caller provides every buffer."""
