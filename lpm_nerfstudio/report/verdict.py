"""Decides what would improve a run. Advice is given only on the evidence for it, and the page words it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Bool, Int
from scipy.spatial import KDTree
from torch import Tensor

from lpm_nerfstudio.photographs.findings import Finding
from lpm_nerfstudio.report.survey import Survey

Advice = Literal["folded", "unfinished", "misfits", "exposure", "coverage", "budget", "longer"]

_GOOD, _FAIR = 27, 22  # dB
_MISFIT = 5
"""How many dB below the median training view a photograph must be, to be called a misfit."""
_MOSTLY_LEFT_OUT = 0.3
_FEW_MATCHES = 0.1  # of the median view's
_ALONE = 2.5  # times the usual distance to the nearest camera
_UNEVEN_EXPOSURE = 0.15
"""Stops between the darkest and the brightest. A scene trained without correction absorbs up to five sixths."""
_OVERFITTED = 5
"""How many dB better the training views must be than the held-out ones, to blame the number of photographs."""
_SLIGHTLY_THIN, _THIN, _VERY_THIN = 0.01, 0.1, 0.4
"""Shares of a picture that too few cameras see. The rim of any capture has some."""
_MOST_MARKS = 4
_ENOUGH_VISITS = 100  # steps for each photograph


@dataclass(frozen=True)
class Evidence:
    survey: Survey
    findings: dict[int, Finding]
    """For the training views that were surveyed."""
    is_corrected: bool
    """Whether training allowed for the findings."""
    corrects_exposure: bool
    """Whether it was asked to. A very short run does not get to it."""
    match_counts: Int[Tensor, " views"]
    """For each training view, the matches that agree with its pose."""
    folded: list[int]
    """The training views whose poses, as a group, contradict their photographs."""
    held_out_psnr: float | None
    """With exposure fitted."""
    steps: int
    planned_steps: int
    gaussians: int
    cap: int | None
    """--pipeline.model.max-gs-num"""

    @property
    def training_psnr(self) -> float:
        return float(self.survey.psnrs.nanmean())

    @property
    def gap(self) -> float | None:
        return None if self.held_out_psnr is None else self.training_psnr - self.held_out_psnr

    @property
    def is_overfitted(self) -> bool:
        return self.gap is not None and self.gap >= _OVERFITTED

    @property
    def grade(self) -> Literal["good", "fair", "poor", "unknown"]:
        if self.folded:
            return "poor"
        if self.held_out_psnr is None:
            return "unknown"
        return "good" if self.held_out_psnr >= _GOOD else "fair" if self.held_out_psnr >= _FAIR else "poor"

    @property
    def exposure_range(self) -> float:
        stops = [finding.stops for finding in self.findings.values()]
        return max(stops) - min(stops)

    @cached_property
    def misfits(self) -> list[int]:
        """Training views that render badly and hardly match any other. Where few agree, none can be blamed.

        A bad rendering alone may be the scene's fault, such as a floater in front of that camera. And a camera that
        stands far from the others has nothing to match, however right its pose is.
        """
        psnrs, counts = self.survey.psnrs, self.match_counts[self.survey.view_ids]
        left_out = torch.tensor([finding.left_out for finding in self.findings.values()])
        renders_badly = (psnrs < psnrs.nanmedian() - _MISFIT) | (left_out > _MOSTLY_LEFT_OUT)
        is_unmatched = (counts < _FEW_MATCHES * counts.median()) & self._has_neighbour
        found = torch.tensor(self.survey.view_ids)[renders_badly & is_unmatched].tolist()
        return found if psnrs.nanmedian() >= _FAIR and 4 * len(found) <= len(psnrs) and not self.folded else []

    @property
    def _has_neighbour(self) -> Bool[Tensor, " views"]:
        places, rows = self.survey.views.centres.unique(dim=0, return_inverse=True)  # A panorama's faces share one.
        distances = torch.from_numpy(KDTree(places).query(places, k=[2])[0][:, 0])
        return (distances <= _ALONE * distances.median())[rows]

    @cached_property
    def thin_shares(self) -> dict[int, float]:
        """By training view. A misfit looks where no other camera does, which is no lack of photographs."""
        shares, misfits = self.survey.thin.float().mean((1, 2)).tolist(), self.misfits
        return {view: 0 if view in misfits else share for view, share in zip(self.survey.view_ids, shares, strict=True)}

    @cached_property
    def marks(self) -> list[int]:
        """The training views that show the most of what too few cameras see, well apart from each other."""
        shares, centres = torch.tensor(list(self.thin_shares.values())), self.survey.views.centres
        marks: list[int] = []
        least = _SLIGHTLY_THIN if self.is_overfitted else _THIN
        while len(marks) < _MOST_MARKS and shares.max() > least and not self.folded:
            row = int(shares.argmax())
            marks.append(self.survey.view_ids[row])
            shares[(centres - centres[row]).norm(dim=-1) <= 0.3 * centres.std(0, correction=0).norm()] = 0
        return marks

    @property
    def advice(self) -> list[Advice]:
        """The most urgent first. Wrong poses or a stopped run would confound everything after them."""
        if self.folded:
            return ["folded"]
        if self.steps < self.planned_steps:
            return ["unfinished"]
        can_learn_more = self.gap is not None and not self.is_overfitted and not self.misfits
        is_capped = self.cap is not None and self.gaussians >= 0.95 * self.cap
        is_short = self.steps < _ENOUGH_VISITS * len(self.match_counts)
        evident: dict[Advice, bool] = {
            "misfits": bool(self.misfits),
            "exposure": not self.corrects_exposure and self.exposure_range >= _UNEVEN_EXPOSURE,
            "coverage": bool(self.marks) and (self.is_overfitted or max(self.thin_shares.values()) > _VERY_THIN),
            "budget": can_learn_more and is_capped,
            "longer": can_learn_more and is_short and self.grade != "poor",
        }
        return [advice for advice, holds in evident.items() if holds]
