"""Serves the training views, and matches them before training starts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from nerfstudio.cameras.cameras import Cameras

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.matching.images import MaskedImage
from lpm_nerfstudio.matching.match import choose_matcher, match_views
from lpm_nerfstudio.plugin.cameras import Pinhole, to_views
from lpm_nerfstudio.plugin.compat import without_file_cache
from lpm_nerfstudio.plugin.dataset import PinholeDataset
from lpm_nerfstudio.plugin.photographs import ImageCache, PhotographDatamanager, photograph_of
from lpm_nerfstudio.plugin.run_config import LpmDatamanagerConfig
from lpm_nerfstudio.plugin.runs.cameras import GivenParser, StoredDataset, StoredParser, config_of, stored_parser
from lpm_nerfstudio.plugin.uploads import Uploads
from lpm_nerfstudio.view_order import spread_passes
from lpm_nerfstudio.views import Matches


class LpmDatamanager(PhotographDatamanager):
    """`FullImageDatamanager` with the matches that LPM needs, and with an earlier run's cameras if there is one."""

    config: LpmDatamanagerConfig

    def __init__(self, config: LpmDatamanagerConfig, **kwargs: Any) -> None:
        config.dataparser.data = config.data or config.dataparser.data
        if config.extension is not None:
            parser = config_of(GivenParser(config.dataparser, config.extension.splits))
        else:
            stored = stored_parser(config.earlier_run, config.dataparser)
            parser = config_of(stored) if stored else config.dataparser
        try:
            super().__init__(replace(config, dataparser=parser), **kwargs)
        except EOFError:
            raise UserError(
                f"{type(config.dataparser).__name__} asked the question above, and there is no terminal to answer it. "
                "Leave out the dataparser to have the layout worked out."
            ) from None
        self.config, self._round_start, self._last_step = config, 0, -1
        # The order waits for the first step. By then the cameras are adjusted, as a resumed run will find them.
        if vars(self).pop("_spread_passes", None):
            self.train_unseen_cameras: list[int] = []

    @cached_property
    def dataset_type(self) -> Callable[..., PinholeDataset]:  # type: ignore[override]
        if isinstance(self.dataparser, StoredParser):
            return without_file_cache(partial(StoredDataset, self.dataparser.config.data))
        return without_file_cache(super().dataset_type)

    def get_datapath(self) -> Path:
        """Where `ns-viewer` saves camera paths, which must not be the capture."""
        return self.config.earlier_run or Path()

    @property
    def holds_out(self) -> bool:
        """With `--eval-mode all` the scored views are also trained on."""
        return set(self.eval_dataset.image_filenames).isdisjoint(self.train_dataset.image_filenames)

    def require_times(self) -> None:
        times = self.train_dataset.cameras.times
        if times is None or times.min() == times.max():
            raise UserError(
                f"The training views of {self.config.dataparser.data} have no times, or all the same one. Give every "
                'frame of a transforms.json a "time", or train splatfacto-lpm if nothing in the scene moves.'
            )
        if times.min() < 0 or times.max() > 1:
            raise UserError(
                f"{type(self.config.dataparser).__name__} gives times outside 0 to 1. Leave out the dataparser, so "
                "that they are scaled."
            )

    def match_training_views(self, **sharing: Any) -> Matches:
        """Also writes the matcher that it chose into the config. `sharing` is a rank's, for `match_views`."""
        settings, metadata = self.config.matching, self.train_dataparser_outputs.metadata
        tracks, seed_points = metadata.get("tracks"), metadata.get("points3D_xyz")
        settings.matcher, reason = choose_matcher(settings, has_tracks=tracks is not None)
        print(f"Matching with {settings.matcher}, because {reason}.")
        views = to_views(self.train_dataset.cameras)
        matches = match_views(
            views, self.photograph, settings, tracks=tracks, seed_points=seed_points, device=self.device, **sharing
        )
        print(f"{len(matches):,} matches between {len(views):,} training views agree with their poses.")
        return matches

    def photograph(self, index: int) -> MaskedImage:
        return photograph_of(self.cached_train[index])

    def next_train(self, step: int) -> tuple[Cameras, dict]:
        index = self._view_at(step)
        if index not in self._single_cameras:
            camera = self.train_cameras[index : index + 1].to(self.device)
            camera.metadata = {**(camera.metadata or {}), "cam_idx": index, "pinhole": Pinhole.of(camera, self.device)}
            self._single_cameras[index] = camera
        batch = self._batches[index].copy()
        stride, self._last_step = max(1, step - self._last_step), step  # Several devices take turns.
        if (following := step + stride - self._round_start) < len(self.train_unseen_cameras):
            self._batches.read_ahead(self.train_unseen_cameras[following])
        return self._single_cameras[index], batch

    @cached_property
    def _batches(self) -> ImageCache | Uploads:
        must_copy = torch.device(self.device).type == "cuda" and self.cached_train[0]["image"].is_cpu
        return Uploads(self.cached_train, self.device) if must_copy else self.cached_train

    def sample_train_cameras(self) -> list[int]:
        is_spread = self.config.train_cameras_sampling_strategy == "spread"
        return next(self._spread_passes) if is_spread else super().sample_train_cameras()

    @cached_property
    def _spread_passes(self) -> Iterator[list[int]]:
        return spread_passes(to_views(self.train_dataset.cameras), self.config.train_cameras_sampling_seed or 0)

    def _view_at(self, step: int) -> int:
        """Replays the shuffles up to this step, so a resumed or repeated step gets the view that it would have had."""
        while step >= self._round_start + len(self.train_unseen_cameras):
            self._round_start += len(self.train_unseen_cameras)
            self.train_unseen_cameras = self.sample_train_cameras()
        return self.train_unseen_cameras[(step - self._round_start) % len(self.train_unseen_cameras)]

    @cached_property
    def _single_cameras(self) -> dict[int, Cameras]:
        """Indexing `Cameras` takes as long as drawing a small scene, so each view is indexed once."""
        return {}

    @property
    def fixed_indices_eval_dataloader(self) -> "_HeldOutViews":  # type: ignore[override]
        return _HeldOutViews(self)


class _HeldOutViews(Sequence):
    """Reads a photograph only when asked, since they may not all fit in memory."""

    def __init__(self, datamanager: LpmDatamanager) -> None:
        self._datamanager = datamanager

    def __len__(self) -> int:
        return len(self._datamanager.eval_dataset)

    def __getitem__(self, index: int) -> tuple[Cameras, dict]:  # type: ignore[override]
        source = self._datamanager
        batch = source.cached_eval[index].copy()
        return source.eval_dataset.cameras[index : index + 1].to(source.device), batch
