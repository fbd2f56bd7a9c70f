"""Loads the photographs, on any device, and keeps as many of them in memory as fit."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.data.datamanagers.full_images_datamanager import FullImageDatamanager, FullImageDatamanagerConfig

from lpm_nerfstudio.capture.progress import in_parallel
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.machine import free_memory
from lpm_nerfstudio.matching.images import MaskedImage
from lpm_nerfstudio.plugin.dataset import PinholeDataset

MEMORY_SHARE = 0.4
"""Of the free memory, for the images. The rest is for the Gaussians."""
GPU_MEMORY_SHARE = 0.2


class ImageCache(Sequence):
    """A dataset's items. All are read once, to find broken files now; those past the budget again on each use."""

    def __init__(self, dataset: PinholeDataset, budget: float, device: torch.device | str, title: str) -> None:
        self._dataset, self._device = dataset, device
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[dict]] = {}
        fitting = int((most_bytes(dataset).cumsum(0) <= budget).sum())

        def load(index: int) -> dict | None:
            item = self._read(index)
            return item if index < fitting else None

        self._items = in_parallel(load, range(len(dataset)), title)
        if fitting < len(dataset):
            print(f"{fitting} of {len(dataset)} images fit in memory. The others are read from disk as needed.")

    def read_ahead(self, index: int) -> None:
        """If this item is not kept, starts to read it on another thread."""
        if self._items[index] is None:
            self._ahead = {index: self._reader.submit(self._read, index)}

    def _read(self, index: int) -> dict:
        item = self._dataset.get_data(index, "uint8")
        return {key: value.to(self._device) if torch.is_tensor(value) else value for key, value in item.items()}

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if ahead := self._ahead.get(index):
            return ahead.result()
        return self._items[index] or self._read(range(len(self))[index])


def photograph_of(item: dict) -> MaskedImage:
    """A dataset's item, as the core takes it."""
    return item["image"], item["mask"][..., 0] if "mask" in item else None


def most_bytes(dataset: PinholeDataset) -> torch.Tensor:
    """For each view, counting a channel for alpha or a mask."""
    return 4 * (dataset.cameras.width * dataset.cameras.height).flatten()


class PhotographDatamanager(FullImageDatamanager):
    """Its datasets' cameras are undistorted pinholes from the start, and its images are always bytes."""

    train_dataset: PinholeDataset
    eval_dataset: PinholeDataset

    def __init__(self, config: FullImageDatamanagerConfig, *args: Any, **kwargs: Any) -> None:
        try:
            super().__init__(config, *args, **kwargs)
        except (AssertionError, OSError, KeyError, ValueError, RuntimeError) as error:
            if type(config.dataparser).__module__.startswith("nerfstudio."):
                # Nerfstudio's own parsers have no other way to report bad input.
                raise UserError(
                    f"{type(config.dataparser).__name__} cannot read {config.dataparser.data} ({error!r}). "
                    "Check the path, or leave out the dataparser to have the layout worked out."
                ) from None
            raise

    @cached_property
    def dataset_type(self) -> type[PinholeDataset]:
        return PinholeDataset

    @cached_property
    def train_cameras(self) -> Cameras:  # type: ignore[override]
        return self.train_dataset.cameras.to(self._cache_plan[0])

    @cached_property
    def cached_train(self) -> ImageCache:  # type: ignore[override]
        self.cached_eval  # noqa: B018  A broken held-out image must stop the run now, not after it.
        return self._cache(self.train_dataset, "Loading training images")

    @cached_property
    def cached_eval(self) -> ImageCache:  # type: ignore[override]
        return self._cache(self.eval_dataset, "Loading held-out images")

    def _cache(self, dataset: PinholeDataset, title: str) -> ImageCache:
        device, share = self._cache_plan
        return ImageCache(dataset, share * int(most_bytes(dataset).sum()), device, title)

    @cached_property
    def _cache_plan(self) -> tuple[torch.device, float]:
        """Where the images are kept, and what share of them fits there."""
        device = torch.device(self.device)
        needed = int(most_bytes(self.train_dataset).sum() + most_bytes(self.eval_dataset).sum())
        wants_gpu = device.type == "cuda" and self.config.cache_images == "gpu"
        if wants_gpu and needed < GPU_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]:
            return device, 1.0
        return torch.device("cpu"), MEMORY_SHARE * free_memory() / self.world_size / needed

    def get_train_rays_per_batch(self) -> int:
        return int(self.train_dataset.cameras.width[0] * self.train_dataset.cameras.height[0])
