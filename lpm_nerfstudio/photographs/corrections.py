"""What a training loop calls: it surveys the photographs now and then, and corrects each step's pair of images."""

import math
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lpm_nerfstudio.photographs.blur import blurred, fit_blurs, spectra
from lpm_nerfstudio.photographs.cells import GRID, Cells, Comparison, Sightings, neighbours_of
from lpm_nerfstudio.photographs.config import PhotographsConfig
from lpm_nerfstudio.photographs.exposure import (
    Exposure,
    falloff,
    fit_exposures,
    fit_vignetting,
    lenses_of,
    vignetting_evidence,
)
from lpm_nerfstudio.photographs.findings import Finding
from lpm_nerfstudio.photographs.passers_by import kept_pixels, passers_by, strangeness
from lpm_nerfstudio.photographs.prediction import predicted
from lpm_nerfstudio.render.loss import Image
from lpm_nerfstudio.views import Views

_SURVEYS = (0.12, 0.36, 0.04, 0.22, 0.55, 0.08, 0.45, 0.02, 0.28, 0.16, 0.7)
"""As shares of the run, the most useful first."""
_TROUBLED_SHARE, _NOTABLE_LOG_GAIN = 0.2, 0.1
_STEPS_PER_COMPARISON = 5
_SHORTEST_RUN, _VISITS_BEFORE_SURVEY = 50, 12
_VIEWS_AT_ONCE = 16
_GAMMA = 2.2


def survey_steps(
    run_length: int, views: int, share_in_view: float = 1.0, is_troubled: bool = False, ranks: int = 1
) -> set[int]:
    """A survey draws every view, so a run has as many as it can afford: none if it does not see each view twice.

    Photographs that the first finds troubled are worth a second, unless the run is short for being shared between
    ranks: each of those draws every view for itself.

    It waits until each place, which that share of the views see, has been trained, or it would blame the views.
    """
    if views < 2 or run_length < max(2 * views / ranks, _SHORTEST_RUN):
        return set()
    count = max(1 + (is_troubled and run_length >= 2 * views), run_length // (_STEPS_PER_COMPARISON * views))
    earliest = _VISITS_BEFORE_SURVEY / max(share_in_view, 1 / views) / ranks
    steps = {round(max(share * run_length, earliest)) for share in _SURVEYS[:count]}
    return steps if earliest <= max(_SURVEYS) * run_length else set()


class Corrections(torch.nn.Module):
    """What the last survey found for each training view.

    What is switched on is held in frozen parameters, which checkpoints and the other ranks receive with the Gaussians.
    """

    log_gains: Float[Tensor, "views 3"]
    offsets: Float[Tensor, " views"]
    vignetting: Float[Tensor, " views"]
    depth: Float[Tensor, ""]
    """The scene's typical one, which says how near two viewpoints are."""
    hidden: Bool[Tensor, "views grid grid"]
    blurs: Float[Tensor, "views 3"]

    def __init__(self, config: PhotographsConfig, count: int) -> None:
        super().__init__()
        self.config, self.needs_surveys = config, config.exposure or config.passers_by or config.blur
        for name, values, is_on in (
            ("log_gains", torch.zeros(count, 3), config.exposure),
            ("offsets", torch.zeros(count), config.exposure),
            ("vignetting", torch.zeros(count), config.exposure),
            ("depth", torch.ones(()), config.exposure),
            ("hidden", torch.zeros(count, GRID, GRID, dtype=torch.bool), config.passers_by),
            ("blurs", torch.zeros(count, 3), config.blur),
        ):
            if is_on:
                self.register_parameter(name, torch.nn.Parameter(values, requires_grad=False))
            else:
                self.register_buffer(name, values, persistent=False)
        self._forget()

    def _forget(self) -> None:
        self._flags: list[list[bool]] = []
        self._predicted: list[Exposure] = []
        self._is_troubled: bool | None = None

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """A checkpoint may be of other views, or of a run without corrections. The next survey then finds them."""
        for name, own in self.named_parameters():
            if prefix + name not in state or state[prefix + name].shape != own.shape:
                state[prefix + name] = own.detach()
        super()._load_from_state_dict(state, prefix, *others)
        self._forget()

    def _has(self, view: int) -> list[bool]:
        """Kept on the host, so that only the step after a survey waits for the device."""
        if not self._flags:
            found = self.log_gains.any(1), self.hidden.flatten(1).any(1), self.blurs.any(1)
            self._flags = torch.stack(found, dim=1).tolist()
        return self._flags[view]

    @property
    def is_troubled(self) -> bool:
        """Whether many of the photographs have a fault. Asking waits for the device only after a survey."""
        if self._is_troubled is None:
            exposed = self.log_gains.abs().amax(1) > _NOTABLE_LOG_GAIN
            faulty = exposed | self.hidden.flatten(1).any(1) | self.blurs.any(1)
            self._is_troubled = float(faulty.float().mean()) > _TROUBLED_SHARE
        return self._is_troubled

    def is_blurred(self, view: int) -> bool:
        return self._has(view)[2]

    def correct(
        self, view: int, rendered: Image, photograph: Tensor, mask: Tensor | None
    ) -> tuple[Image, Tensor, Tensor | None]:
        """Blurs the rendering as the photograph is, gives that (RGB or RGBA) the scene's look, and masks passers-by."""
        has_exposure, has_passers_by, has_blur = self._has(view)
        if has_blur:
            rendered = blurred(rendered, self.blurs[view])
        if has_exposure:
            colours = self.exposure(view).undo(photograph[..., :3], rendered)
            photograph = colours if photograph.shape[-1] == 3 else torch.cat([colours, photograph[..., 3:]], dim=-1)
        if has_passers_by:
            kept = kept_pixels(self.hidden[view], *rendered.shape[:2])
            mask = kept if mask is None else kept * mask
        return rendered, photograph, mask

    @torch.no_grad()
    def survey(self, views: Views, compare: Callable[[int], Comparison]) -> None:
        """Compares every photograph with the scene, and with the others of the same place."""
        config, pooled, binned = self.config, [], []
        for view in range(len(views)):
            comparison = compare(view)
            pooled.append(comparison.pooled())
            if config.blur:
                binned.append(spectra(comparison, self.hidden[view]))
        cells = Cells.of(pooled)
        if not cells.usable.any():
            return
        self.depth.copy_(cells.depths[cells.usable].median())
        shading, trusted = falloff(self.vignetting, views.sizes), cells.usable & ~self.hidden.flatten(1)
        log_gains, offsets = fit_exposures(cells.photographs, cells.renderings * shading, trusted)
        gains = log_gains.exp()[:, None] * shading
        residuals = (cells.photographs - (cells.renderings * gains + offsets[:, None, None]).clamp(0, 1)) / gains

        neighbours, lenses, strange, evidence = neighbours_of(views, float(self.depth)), lenses_of(views), [], []
        for batch in torch.arange(len(views), device=neighbours.device).split(_VIEWS_AT_ONCE):
            sightings = Sightings.of(batch, neighbours[batch], views, cells)
            strange.append(strangeness(sightings, cells, residuals))
            evidence.append(vignetting_evidence(sightings, cells, views, lenses))
        if config.exposure:
            self.log_gains.copy_(log_gains)
            self.offsets.copy_(offsets)
            self.vignetting.copy_(fit_vignetting(torch.cat(evidence), lenses))
        if config.passers_by and views.times is None:  # In a capture with times, what moves is the subject.
            self.hidden.copy_(passers_by(torch.cat(strange)))
        if config.blur:
            self.blurs.copy_(fit_blurs(binned, log_gains.exp()))
        self._forget()

    def exposure(self, view: int) -> Exposure:
        return Exposure(self.log_gains[view], self.offsets[view], self.vignetting[view])

    def as_photographed(self, view: int, rendered: Image) -> Image:
        has_exposure, _, has_blur = self._has(view)
        rendered = blurred(rendered, self.blurs[view]) if has_blur else rendered
        return self.exposure(view).apply(rendered) if has_exposure else rendered

    def use_held_out(
        self,
        training: Views,
        held_out: Views,
        exif: tuple[Tensor, Tensor] | None = None,
        turns: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """For the views of each set, `exif` has the log of their exposure or NaN, and `turns` their order."""
        self._split = training, held_out, exif, turns
        self._forget()

    def held_out_exposure(self, view: int) -> Exposure:
        """From the training views near it in space and in turn, its EXIF and its lens. Its pixels play no part."""
        if not self._predicted:
            training, held_out, *clues = self._split
            known = torch.cat([self.log_gains, self.offsets[:, None]], dim=1).cpu()
            rows = predicted(known, training, held_out, float(self.depth), *clues).to(self.depth.device)
            ours, theirs = lenses_of(training + held_out).to(rows.device).split([len(training), len(held_out)])
            by_lens = rows.new_zeros(len(ours) + len(theirs)).index_put_((ours,), self.vignetting)
            self._predicted = [Exposure(*parts) for parts in zip(rows[:, :3], rows[:, 3], by_lens[theirs], strict=True)]
        return self._predicted[view]

    def findings(self, views: Views, moved: list[float] | None = None) -> list[Finding]:
        """`moved` is from the adjustment of the poses, if there was one."""
        stops = self.log_gains.mean(1) * _GAMMA / math.log(2)
        # A Gaussian spreads as far as a streak of √12 standard deviations.
        lengths = (self.blurs * self.blurs.new_tensor([1, 1, 12**0.5])).norm(dim=1).cpu() * views.sizes.amax(1).cpu()
        columns = stops.tolist(), self.hidden.float().mean((1, 2)).tolist(), lengths.tolist()
        return [Finding(*row) for row in zip(*columns, moved or [0.0] * len(views), strict=True)]
