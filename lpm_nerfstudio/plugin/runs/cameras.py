"""A run keeps what its dataparser gave it, so that it opens without the capture and always in the same frame."""

import os
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict, cast

from nerfstudio.cameras.cameras import Cameras
from nerfstudio.data.dataparsers.base_dataparser import DataParser, DataParserConfig, DataparserOutputs
from nerfstudio.data.scene_box import SceneBox
from torch import Tensor

from lpm_nerfstudio.cache import cache_folder
from lpm_nerfstudio.errors import UserError, exit_on_user_error
from lpm_nerfstudio.plugin.dataset import PinholeDataset, videos_of, with_frames_restored
from lpm_nerfstudio.plugin.runs.files import CAMERAS, is_plain, mapped, read_tensors, write_tensors
from lpm_nerfstudio.plugin.runs.inventory import Changes, compare, digest_of, inventory
from lpm_nerfstudio.views import Tracks

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.datamanager import LpmDatamanager

_CAMERA_FIELDS = ("camera_to_worlds", "fx", "fy", "cx", "cy", "width", "height", "times")
_SEEDING = ("points3D_xyz", "points3D_rgb", "tracks")


class _Split(TypedDict):
    """`DataparserOutputs`, in values that load without running code."""

    images: list[str]
    cameras: dict[str, Tensor]
    alpha_color: Tensor | None
    aabb: Tensor
    transform: Tensor
    scale: float
    metadata: dict


class _Stored(TypedDict):
    settings: dict[str, str]
    includes_time: bool
    train: _Split
    test: _Split
    files: list[tuple[str, str]]
    """Paths and digests. The first release has none."""


def store_cameras(run: Path, datamanager: "LpmDatamanager") -> None:
    parser = datamanager.config.dataparser
    train = _to_plain(datamanager.train_dataset._dataparser_outputs)
    test = _to_plain(datamanager.eval_dataset._dataparser_outputs, left_out=_SEEDING)
    files = [(str(path), digest) for path, digest in inventory(parser.data, _files_used(train, test)).items()]
    train, test, files = mapped((train, test, files), _Roots(parser.data).relative)
    stored = _Stored(
        settings=_settings(parser), includes_time=datamanager.includes_time, train=train, test=test, files=files
    )
    write_tensors(run / CAMERAS, run, stored)


def _files_used(*splits: _Split) -> list[Path]:
    """The photographs and masks. A video stands for its frames, which are in the cache."""
    used = []
    for split in splits:
        metadata, images = split["metadata"], split["images"]
        rig, videos = metadata.get("rig", {}).get("path"), videos_of(metadata, len(images))
        used += [rig or video or image for image, video in zip(images, videos, strict=True)]
        used += [each["mask"] for each in metadata["sources"] if each["mask"]]
    return [Path(path) for path in used]


def stored_parser(run: Path | None, config: DataParserConfig) -> "StoredParser | None":
    """None if the capture must be read: there is no such run, or its cameras were made with other settings."""
    if run is None or not (run / CAMERAS).exists():
        return None
    remedy = "Copy it again, or remove it to read the cameras from the capture."
    stored = cast(_Stored, read_tensors(run / CAMERAS, remedy))
    return StoredParser(config, stored) if stored["settings"].items() <= _settings(config).items() else None


def config_of(parser: DataParser) -> DataParserConfig:
    """One whose `setup` gives this very parser."""
    return replace(parser.config, _target=lambda _: parser)  # type: ignore[arg-type]


def _settings(config: DataParserConfig) -> dict[str, str]:
    names = {field.name for field in fields(config)} - {"_target", "data"}
    return {"parser": type(config).__name__} | {name: str(getattr(config, name)) for name in sorted(names)}


def _to_plain(outputs: DataparserOutputs, left_out: tuple[str, ...] = ()) -> _Split:
    metadata = {name: vars(value) if name == "tracks" else value for name, value in outputs.metadata.items()}
    # Nerfstudio's parsers also put objects in the metadata, which none of our methods reads.
    metadata = {name: value for name, value in metadata.items() if name not in left_out and is_plain(value)}
    return {
        "images": [str(path) for path in outputs.image_filenames],
        "cameras": {name: getattr(outputs.cameras, name) for name in _CAMERA_FIELDS},
        "alpha_color": outputs.alpha_color,
        "aabb": outputs.scene_box.aabb,
        "transform": outputs.dataparser_transform,
        "scale": float(outputs.dataparser_scale),
        "metadata": metadata | {"file_sizes": [path.stat().st_size for path in outputs.image_filenames]},
    }


def _from_plain(plain: _Split) -> DataparserOutputs:
    metadata = plain["metadata"]
    return DataparserOutputs(
        image_filenames=[Path(path) for path in plain["images"]],
        cameras=Cameras(**plain["cameras"], metadata={}),
        alpha_color=plain["alpha_color"],
        scene_box=SceneBox(plain["aabb"]),
        metadata=metadata | ({"tracks": Tracks(**metadata["tracks"])} if "tracks" in metadata else {}),
        dataparser_transform=plain["transform"],
        dataparser_scale=plain["scale"],
    )


@dataclass(frozen=True)
class _Roots:
    """Paths are stored from the capture or, as a video's frames are, from the cache. Either may move."""

    capture: Path

    def relative(self, value: object) -> object:
        if not (isinstance(value, str) and os.path.isabs(value)):
            return value
        is_frame = Path(value).is_relative_to(cache_folder("frames")) and not Path(value).is_relative_to(self.capture)
        mark, root = ("<cache>", cache_folder("")) if is_frame else ("<capture>", self.capture)
        return mark + Path(os.path.relpath(value, root)).as_posix() if Path(value).drive == root.drive else value

    def absolute(self, value: object) -> object:
        if isinstance(value, str):
            for mark, root in ("<cache>", cache_folder("")), ("<capture>", self.capture):
                if value.startswith(mark):
                    return os.path.normpath(root / value.removeprefix(mark))
        return value


class StoredParser(DataParser):
    def __init__(self, config: DataParserConfig, stored: _Stored) -> None:
        super().__init__(config)
        self._stored, self.includes_time = stored, stored["includes_time"]

    def changes_in(self, capture: Path) -> Changes:
        """How it differs from the capture that the run was trained on."""
        then, now = (mapped(self._stored, _Roots(root).absolute) for root in (self.config.data, capture))
        used = _files_used(now["train"], now["test"])
        if "files" in then:
            moved = {Path(old): Path(new) for (old, _), (new, _) in zip(then["files"], now["files"], strict=True)}
            return compare({Path(path): digest for path, digest in then["files"]}, moved, capture, used)
        # The first release kept only the sizes of the photographs.
        digests, moved = {}, {}
        for first, second in (then["train"], now["train"]), (then["test"], now["test"]):
            paths = (map(Path, each["images"]) for each in (first, second))
            for old, new, size in zip(*paths, first["metadata"]["file_sizes"], strict=True):
                same = [path for path in (old, new) if path.is_file() and path.stat().st_size == size]
                moved[old], digests[old] = new, digest_of(same[0]) if same else ""
        return replace(compare(digests, moved, capture, used), is_exact=False)

    def _generate_dataparser_outputs(self, split: str = "train", **kwargs: object) -> DataparserOutputs:
        plain = self._stored["train"] if split == "train" else self._stored["test"]
        return _from_plain(mapped(plain, _Roots(self.config.data).absolute))


class GivenParser(DataParser):
    """Hands over outputs that are already made."""

    def __init__(self, config: DataParserConfig, splits: dict[str, DataparserOutputs]) -> None:
        super().__init__(config)
        self._splits = splits

    def _generate_dataparser_outputs(self, split: str = "train", **kwargs: object) -> DataparserOutputs:
        return self._splits["train" if split == "train" else "test"]


class StoredDataset(PinholeDataset):
    """Looks for the capture only when a photograph is asked for."""

    def __init__(self, capture: Path, dataparser_outputs: DataparserOutputs, scale_factor: float = 1.0) -> None:
        super().__init__(dataparser_outputs, scale_factor)
        self._capture = capture

    def missing_photographs(self) -> list[Path]:
        return [path for path in self.image_filenames if not path.exists()]

    @cached_property
    def problem(self) -> str | None:
        """Why the photographs cannot be used."""
        capture = self._capture
        if self.missing_photographs():
            self.image_filenames[:] = with_frames_restored(self.image_filenames, self.metadata)
        if missing := self.missing_photographs():
            return f"This needs the run's photographs, and {missing[0] if capture.exists() else capture} is not there."
        sizes = zip(self.image_filenames, self.metadata["file_sizes"], strict=True)
        if all(path.stat().st_size != size for path, size in sizes):
            return f"{capture} holds other photographs than those that the run was trained on."
        return None

    def get_data(self, image_idx: int, image_type: Literal["uint8", "float32"] = "float32") -> dict:
        if self.problem:
            raise UserError(
                f"{self.problem} Put back any that you removed, or train a new run without them. If the capture has "
                "moved, set LPM_DATA=/its/new/path in the environment, or give that path to ns-train as --data."
            )
        return super().get_data(image_idx, image_type)

    @exit_on_user_error()
    def __getitem__(self, image_idx: int) -> dict:  # how `ns-render dataset` reads
        return super().__getitem__(image_idx)
