"""How a photograph's colours follow from the scene's: gain × vignetting × scene + offset."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lpm_nerfstudio.photographs.cells import Cells, Sightings, cell_centres, squared_radii
from lpm_nerfstudio.views import Views

_CLIPPED = 0.97
_DARK = 0.05
_MEAN_SQUARED_RADIUS = 1 / 3
_MOST_LOG_GAIN, _MOST_VIGNETTING = 2.0, -1.5
_PAIRS = 3
_OFFSET_RIDGE = 0.03
_MOST_OFFSET = 0.04  # Beyond it, the few views of one corner drift from the rest and the scene there turns to fog.


@dataclass(frozen=True)
class Exposure:
    """Of one photograph."""

    log_gains: Float[Tensor, "3"]
    offset: Float[Tensor, ""]
    vignetting: Float[Tensor, ""]
    """The log of a corner's brightness over the middle's."""

    def apply(
        self, rendered: Float[Tensor, "height width 3"], alpha: Tensor | float = 1.0, background: Tensor | float = 0.0
    ) -> Float[Tensor, "height width 3"]:
        """The scene as this photograph would show it. The background that shows through is left as it is."""
        scene = rendered - (1 - alpha) * background
        return (rendered + scene * (self._gains(rendered) - 1) + alpha * self.offset).clamp(0, 1)

    def undo(self, photograph: Float[Tensor, "height width 3"], rendered: Float[Tensor, "height width 3"]) -> Tensor:
        """The photograph in the scene's look. A clipped pixel says only that the scene is at least so bright."""
        least = (photograph - self.offset).div_(self._gains(photograph)).clamp_(0, 1)
        clipped = (photograph - _CLIPPED).mul_(2 / (1 - _CLIPPED)).clamp_(0, 1)
        return (rendered.detach() - least).clamp_(min=0).mul_(clipped).add_(least)

    def _gains(self, image: Tensor) -> Float[Tensor, "height width 3"]:
        """A Gaussian falloff is the product of one along the rows and one along the columns."""
        height, width = image.shape[:2]
        strength = self.vignetting / (height**2 + width**2)
        rows, columns = (torch.arange(1 - n, n, 2, device=image.device).square() * strength for n in (height, width))
        along_row = (columns[:, None] + self.log_gains - _MEAN_SQUARED_RADIUS * self.vignetting).exp()
        return rows.exp().outer(along_row.flatten()).view(height, width, 3)


def falloff(vignetting: Float[Tensor, " views"], sizes: Int[Tensor, "views 2"]) -> Float[Tensor, "views cells 1"]:
    radii = squared_radii(cell_centres(sizes.device), sizes[:, None])
    return (vignetting[:, None] * (radii - _MEAN_SQUARED_RADIUS)).exp()[..., None]


def fit_exposures(
    photographs: Float[Tensor, "views cells 3"], renderings: Float[Tensor, "views cells 3"], usable: Bool[Tensor, "..."]
) -> tuple[Float[Tensor, "views 3"], Float[Tensor, " views"]]:
    """Log gains and offsets, by reweighted least squares from the median ratio. The average photograph has none."""
    y, x = photographs.mT.contiguous(), renderings.mT.contiguous()
    valid = usable[:, None] & (y < _CLIPPED) & (x < _CLIPPED)
    gains = ((y + 1e-2) / (x + 1e-2)).where(valid, torch.nan).nanmedian(-1, keepdim=True).values.nan_to_num(1.0)
    offsets = torch.zeros_like(gains[:, :1])
    spread = (y - gains * x).abs().where(valid, torch.nan).flatten(1).nanmedian(1).values.nan_to_num(1.0) + 1e-3
    for _ in range(3):
        weights = valid / (1 + ((y - gains * x - offsets) / (3 * spread[:, None, None])).square()).square()
        n, sx, sy, sxx, sxy = ((weights * term).sum(-1, keepdim=True) for term in (1, x, y, x * x, x * y))
        sxx, sxy = sxx + 1e-3, sxy + 1e-3  # a view with nothing to go by keeps a gain of 1
        leverage = (n * (1 + _OFFSET_RIDGE) - sx * sx / sxx).sum(1, keepdim=True) + 1e-3
        offsets = ((sy - sx * sxy / sxx).sum(1, keepdim=True) / leverage).clamp(-_MOST_OFFSET, _MOST_OFFSET)
        gains = ((sxy - offsets * sx) / sxx).clamp(min=1e-2)
    log_gains = gains[..., 0].log()
    return (log_gains - log_gains.mean(0)).clamp(-_MOST_LOG_GAIN, _MOST_LOG_GAIN), (offsets - offsets.mean()).flatten()


def lenses_of(views: Views) -> Int[Tensor, " views"]:
    """Numbers the views by the shape of their image and their field of view, to within a tenth."""
    shape = views.sizes.amax(-1) / views.sizes.amin(-1)
    zoom = views.focal_lengths[:, 0] / views.sizes.amax(-1)
    features = torch.stack([shape, zoom], dim=-1).log()
    return (10 * (features - features.median(0).values)).round().long().unique(dim=0, return_inverse=True)[1]


def vignetting_evidence(sightings: Sightings, cells: Cells, views: Views, lenses: Tensor) -> Float[Tensor, "batch 2"]:
    """The two sums of a regression of log brightness on squared radius, over the neighbours with the same lens.

    It compares photograph with photograph, because the scene soon learns much of the vignetting itself.
    """
    batch, *others = vars(sightings).values()
    sightings = Sightings(batch, *(values[:, -_PAIRS:] for values in others))  # The furthest tell most.
    own, theirs = cells.photographs[sightings.views, None], sightings.sample(cells.photographs)
    valid = sightings.seen & cells.usable[sightings.views, None] & (torch.maximum(own, theirs).amax(-1) < _CLIPPED)
    own, theirs = own.mean(-1), theirs.mean(-1)
    valid &= torch.minimum(own, theirs) > _DARK
    y = (own.clamp(min=_DARK) / theirs.clamp(min=_DARK)).log()
    x = squared_radii(cell_centres(y.device), views.sizes[sightings.views, None, None])
    x = x - squared_radii(sightings.fractions.clamp(0, 1), views.sizes[sightings.neighbours, None])
    y = y - y.where(valid, torch.nan).nanmedian(-1, keepdim=True).values.nan_to_num(0.0)
    residuals = y
    for _ in range(3):
        weights = valid / (1 + (residuals / 0.05).square())
        total = weights.sum(-1, keepdim=True).clamp(min=1e-6)
        x, y = (values - (weights * values).sum(-1, keepdim=True) / total for values in (x, y))
        sxy, sxx = ((weights * x * values).sum(-1, keepdim=True) for values in (y, x))
        residuals = y - x * sxy / (sxx + 1e-2)
    return (torch.cat([sxy, sxx], dim=-1) * (lenses[sightings.neighbours] == lenses[batch, None])[..., None]).sum(1)


def fit_vignetting(evidence: Float[Tensor, "views 2"], lenses: Int[Tensor, " views"]) -> Float[Tensor, " views"]:
    """Each view's, from all that share its lens. It is near 0 for want of evidence, and never brightens corners."""
    sxy, sxx = torch.zeros_like(evidence).index_add_(0, lenses, evidence)[lenses].unbind(-1)
    return (sxy / (sxx + 10)).clamp(_MOST_VIGNETTING, 0)
