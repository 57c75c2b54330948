"""`masking_threshold` with the type checks of the public API."""

from functools import wraps
from typing import Any

from numpy.typing import ArrayLike
from streamguard_kernels.jit import Floats

from streamguard.api.arguments import convert_to_array, validate_arguments
from streamguard.audio import masking_threshold as implementation


@validate_arguments
@wraps(implementation.masking_threshold, assigned=["__doc__"])
def masking_threshold(audio: ArrayLike, *args: Any, **kwargs: Any) -> Floats:
    return implementation.masking_threshold(convert_to_array("audio", audio), *args, **kwargs)
