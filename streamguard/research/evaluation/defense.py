"""Defense success criteria: Eq. 9 to 11 of Voice Guard (Li et al., IJCAI 2023)."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DefenseOutcomes:
    """Boolean masks with one entry per trial.

    A clip passes if it is identified as its speaker and, in the strict form, also meets the MOS and CER thresholds.
    """

    clean_clone_passes: np.ndarray  # Only these trials count toward the rates.
    protected_passes: np.ndarray  # Eq. 9, imperceptibility
    protected_clone_fails: np.ndarray  # Eq. 10, defense strength

    @property
    def is_defended(self) -> np.ndarray:
        """Eq. 11: both Eq. 9 and Eq. 10 hold."""
        return np.asarray(self.protected_passes & self.protected_clone_fails)
