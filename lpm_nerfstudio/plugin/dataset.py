"""A dataset whose cameras are pinholes from the start, and whose images are made to match as they are read."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from nerfstudio.cameras.cameras import Cameras, CameraType
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.datasets.base_dataset import InputDataset
from PIL import Image
from torch import Tensor

from lpm_nerfstudio.capture.images import read_header
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.scene import OPENCV_TO_OPENGL
from lpm_nerfstudio.capture.sources import SHORTEST_SIDE, Source
from lpm_nerfstudio.capture.undistortion import UndistortedCamera, undistorted_cameras
from lpm_nerfstudio.errors import UserError


class PinholeDataset(InputDataset):
    """Reads the outputs of the `capture` dataparser, or of any of nerfstudio's."""

    def __init__(self, dataparser_outputs: DataparserOutputs, scale_factor: float = 1.0) -> None:
        if "sources" not in dataparser_outputs.metadata:
            dataparser_outputs = _through_pinholes(dataparser_outputs)
        super().__init__(dataparser_outputs, scale_factor)
        if scale_factor < 1 and len(self) and min(self.cameras.width.min(), self.cameras.height.min()) < SHORTEST_SIDE:
            raise UserError(
                f"Images would be under {SHORTEST_SIDE} pixels across, too few to train on. Raise "
                "--pipeline.datamanager.camera-res-scale-factor."
            )
        self.sources = [Source.from_plain(plain) for plain in self.metadata["sources"]]

    def get_numpy_image(self, image_idx: int) -> np.ndarray:
        return self._rescaled(self.sources[image_idx].read_pixels(self.image_filenames[image_idx]), image_idx)

    def get_data(self, image_idx: int, image_type: Literal["uint8", "float32"] = "float32") -> dict:
        image = self.get_image_uint8(image_idx) if image_type == "uint8" else self.get_image_float32(image_idx)
        data = {"image_idx": image_idx, "image": image}
        if (mask := self.sources[image_idx].read_mask()) is not None:
            data["mask"] = torch.from_numpy(self._rescaled(mask.astype(np.uint8) * 255, image_idx) == 255)[..., None]
        return data

    def _rescaled(self, pixels: np.ndarray, index: int) -> np.ndarray:
        if self.scale_factor == 1:
            return pixels
        image, size = Image.fromarray(pixels), (int(self.cameras.width[index]), int(self.cameras.height[index]))
        # The size was rounded down, so it covers a little less than the whole image.
        right, bottom = np.minimum(np.divide(size, self.scale_factor), image.size)
        return np.array(image.resize(size, Image.Resampling.BILINEAR, (0, 0, right, bottom)))


def videos_of(metadata: dict, views: int) -> list[str | None]:
    """The video that each view was taken from. The first release took one only."""
    return metadata.get("videos") or [metadata.get("video", {}).get("path")] * views


def with_frames_restored(paths: list[Path], metadata: dict) -> list[Path]:
    """The images of a stored run, with the frames that the cache has lost taken from their videos again."""
    from lpm_nerfstudio.capture.video import frames_of
    from lpm_nerfstudio.capture.video_rig import is_video_rig, rig_frames

    if (rig := metadata.get("rig")) and is_video_rig(Path(rig["path"])):
        folder = rig_frames(Path(rig["path"]), *rig["settings"])
        return [folder / path.parent.name / path.name for path in paths]
    videos = videos_of(metadata, len(paths))
    lost = {video for video, path in zip(videos, paths, strict=True) if video and not path.exists()}
    folders = {video: frames_of(Path(video))[0] for video in lost if Path(video).is_file()}
    return [folders.get(video or "", path.parent) / path.name for video, path in zip(videos, paths, strict=True)]


def pinhole_cameras(poses: np.ndarray, pinholes: list[UndistortedCamera], times: Tensor | None) -> Cameras:
    """From the 3 × 4 camera-to-world matrices of the pinholes' lenses, in OpenCV's convention."""
    turned = poses.copy()
    turned[:, :, :3] = poses[:, :, :3] @ np.stack([pinhole.rotation for pinhole in pinholes])
    fx, fy, cx, cy = torch.tensor([(p.fx, p.fy, p.cx, p.cy) for p in pinholes], dtype=torch.float32).T.contiguous()
    width, height = torch.tensor([(p.width, p.height) for p in pinholes]).T.contiguous()
    return Cameras(torch.tensor(turned @ OPENCV_TO_OPENGL).float(), fx, fy, cx, cy, width, height, times=times)


def _through_pinholes(outputs: DataparserOutputs) -> DataparserOutputs:
    """The outputs of one of nerfstudio's dataparsers, as the `capture` dataparser would have given them."""
    if not outputs.image_filenames:
        return replace(outputs, metadata={**outputs.metadata, "sources": []})
    indices, sources = [], []
    for index, path in enumerate(outputs.image_filenames):
        lens = _lens(outputs.cameras[index], path).lit_within(
            (outputs.cameras.metadata or {}).get("fisheye_crop_radius")
        )
        mask = str(outputs.mask_filenames[index]) if outputs.mask_filenames else None
        # Nerfstudio ignores EXIF's rotation. So do we here, unless the camera fits only the upright image.
        upright = read_header(path).stored_size != lens.size
        for pinhole in undistorted_cameras(lens):
            indices.append(index)
            sources.append(Source(lens, pinhole, upright=upright, mask=mask))
    chosen = outputs.cameras[torch.tensor(indices)]
    poses = chosen.camera_to_worlds.double().numpy() @ OPENCV_TO_OPENGL
    return replace(
        outputs,
        image_filenames=[outputs.image_filenames[index] for index in indices],
        cameras=pinhole_cameras(poses, [source.pinhole for source in sources], chosen.times),
        mask_filenames=None,
        metadata={**outputs.metadata, "sources": [source.to_plain() for source in sources]},
    )


def _lens(camera: Cameras, path: Path) -> Lens:
    kind, size = CameraType(int(camera.camera_type)), (int(camera.width), int(camera.height))
    intrinsics = [float(value) for value in (camera.fx, camera.fy, camera.cx, camera.cy)]
    distortion = [0.0] * 6 if camera.distortion_params is None else camera.distortion_params.tolist()
    try:
        return Lens.from_nerfstudio(kind.name, size, intrinsics, distortion)
    except ValueError as error:
        raise UserError(f"The camera of {path} is not supported: {error}. Convert the capture.") from None
