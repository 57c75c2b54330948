"""The guard as an LV2 plug-in: the kernel that `Guard` calls, compiled into a library that needs no Python."""
