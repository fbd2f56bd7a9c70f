"""Keypoints paired by LightGlue. The networks and their downloads are kornia's."""

import socket
import warnings
from pathlib import Path
from pickle import UnpicklingError

import kornia.feature
import torch
from jaxtyping import Int
from torch import Tensor

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.matching.images import MaskedImage, reduced
from lpm_nerfstudio.matching.matcher import Features

KEYPOINTS = 2048
DETECTION_THRESHOLD = 0.05
"""A quarter of ALIKED's default, to reach into plain and blurred areas."""
PATIENCE_SECONDS = 5
"""How long a server may stay silent. torch would wait for as long as a firewall lets it."""
DETECTOR = "aliked" if hasattr(kornia.feature, "ALIKED") else "disk"
"""The last kornia for Python 3.10 has no ALIKED."""
WEIGHTS = "aliked-n16.pth" if DETECTOR == "aliked" else "depth-save.pth", f"{DETECTOR}_lightglue_v0-1_arxiv-pth"
"""kornia's names for its downloads."""


class LightGlueMatcher:
    def __init__(self, device: torch.device | str) -> None:
        """Raises `UserError` if the weights are not on this machine and cannot be downloaded."""
        self._device = device
        self._extractor, self._matcher = (network.to(device) for network in load_networks())

    @torch.no_grad()
    def describe(self, view: int, photograph: MaskedImage) -> Features:
        image = reduced(photograph, self._device)
        size = torch.tensor(image.shape[:0:-1])
        if DETECTOR == "aliked":
            (found,) = self._extractor(image[None])
            best: slice | Tensor = slice(None)
        else:  # DISK's own limit fails on an image without keypoints.
            (found,) = self._extractor(image[None], pad_if_not_divisible=True)
            best = found.detection_scores.argsort(descending=True)[:KEYPOINTS]
        return Features((found.keypoints[best].cpu() + 0.5) / size, found.descriptors[best], size)

    @torch.no_grad()
    def pair(self, first: Features, second: Features) -> Int[Tensor, "matches 2"]:
        if not len(first.fractions) or not len(second.fractions):
            return torch.empty(0, 2, dtype=torch.long)
        return self._matcher({"image0": self._batch(first), "image1": self._batch(second)})["matches"][0].cpu()

    def _batch(self, features: Features) -> dict[str, Tensor]:
        inputs = {
            "keypoints": features.fractions * features.size,
            "descriptors": features.descriptors,
            "image_size": features.size,
        }
        return {name: tensor[None].to(self._device) for name, tensor in inputs.items()}


def weights_folder() -> Path:
    return Path(torch.hub.get_dir(), "checkpoints")


def load_networks() -> tuple[torch.nn.Module, torch.nn.Module]:
    """The detector and LightGlue. Downloads their weights at first use, or raises `UserError`."""
    absent = [path for name in WEIGHTS if not (path := weights_folder() / name).exists()]
    usual_patience = socket.getdefaulttimeout()
    socket.setdefaulttimeout(PATIENCE_SECONDS)
    try:
        # Building a network draws random numbers, and training must not depend on whether the matches were cached.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if DETECTOR == "aliked":
                detector = kornia.feature.ALIKED.from_pretrained("aliked-n16", KEYPOINTS, DETECTION_THRESHOLD)
                return detector, kornia.feature.LightGlue("aliked").eval()
            # That kornia's LightGlue fails if it prunes every keypoint of an image.
            return kornia.feature.DISK.from_pretrained(), kornia.feature.LightGlue("disk", width_confidence=-1).eval()
    except (EOFError, OSError, RuntimeError, UnpicklingError) as error:
        for path in absent:  # torch would keep a network's login page as the weights.
            path.unlink(missing_ok=True)
        raise UserError(
            f"LightGlue's weights are not in {weights_folder()} and cannot be downloaded. "
            "Connect to the internet once, copy that folder from a machine that has them, or choose the matcher "
            f"auto, tracks or sift, which work offline.\nCause: {error}"
        ) from error
    finally:
        socket.setdefaulttimeout(usual_patience)
