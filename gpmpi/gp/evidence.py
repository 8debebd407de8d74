"""What data say of a kernel: Empirical Bayes and Kernel Flow (Chen, Owhadi and Stuart, 2021)."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Evidence:
    """For ``count`` data y with covariance K: ``norm`` is yᵀK⁻¹y, or ‖u†‖² for their interpolant.

    ``thinned`` is the mean of that norm over subsamples of the data, if it was computed.
    """

    norm: float
    log_determinant: float
    count: int
    thinned: float = math.nan

    @property
    def scale(self) -> float:
        """The factor on the amplitude that the likelihood prefers."""
        return math.sqrt(self.norm / self.count)

    def losses(self) -> dict[str, float]:
        """Return the losses by name.

        They are -2 log p(y) up to a constant, the same at its best amplitude, and
        1 - ‖u†(πX)‖²/‖u†(X)‖².
        """
        if not self.norm > 0:
            return dict.fromkeys(("bayes", "profiled", "kernel-flow"), math.nan)
        return {
            "bayes": self.norm + self.log_determinant,
            "profiled": self.count * math.log(self.norm / self.count) + self.log_determinant,
            "kernel-flow": 1 - self.thinned / self.norm,
        }
