"""Gaussians as they are trained and stored."""

import math
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from lpm_nerfstudio.render.types import Gaussians


@dataclass(frozen=True)
class Splats:
    """`Gaussians` before their activations. Indexing it chooses Gaussians."""

    means: Float[Tensor, "gaussians 3"]
    quats: Float[Tensor, "gaussians 4"]
    log_scales: Float[Tensor, "gaussians 3"]
    opacity_logits: Float[Tensor, " gaussians"]
    base_colours: Float[Tensor, "gaussians 3"]
    harmonics: Float[Tensor, "gaussians coefficients 3"]

    @staticmethod
    def of(gaussians: Gaussians) -> "Splats":
        log_scales, logits = gaussians.scales.clamp(min=1e-30).log(), gaussians.opacities.logit(eps=1e-7)
        return Splats(gaussians.means, gaussians.quats, log_scales, logits, gaussians.base_colours, gaussians.harmonics)

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, index: Tensor | slice) -> "Splats":
        return Splats(*(values[index] for values in vars(self).values()))

    def to(self, device: torch.device | str) -> "Splats":
        return Splats(*(values.to(device) for values in vars(self).values()))

    @property
    def degree(self) -> int:
        return math.isqrt(self.harmonics.shape[1] + 1) - 1

    def up_to_degree(self, degree: int) -> "Splats":
        return replace(self, harmonics=self.harmonics[:, : degree * (degree + 2)].contiguous())

    def activated(self) -> Gaussians:
        scales, opacities = self.log_scales.exp(), self.opacity_logits.sigmoid()
        return Gaussians(self.means, self.quats, scales, opacities, self.base_colours, self.harmonics)
