"""Makes the standard streams usable when they are closed or cannot encode every character."""

import io
import os
import sys


def prepare_standard_streams() -> None:
    """Open the null device for each closed stream, and escape the characters that standard output cannot encode.

    Call it before any file is opened: that file would get a closed stream's descriptor, from which `live` reads keys.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # The lowest free descriptor is that of this stream.
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, encoding="utf-8", errors="backslashreplace"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
