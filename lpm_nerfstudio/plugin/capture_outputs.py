"""A capture in nerfstudio's terms."""

import numpy as np
import torch
from nerfstudio.cameras.camera_utils import auto_orient_and_center_poses
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.scene_box import SceneBox

from lpm_nerfstudio.capture.scene import OPENCV_TO_OPENGL, Capture, Photograph
from lpm_nerfstudio.capture.sources import Source, sources_of
from lpm_nerfstudio.plugin.dataset import pinhole_cameras
from lpm_nerfstudio.views import Tracks


def outputs_of(capture: Capture, photographs: list[Photograph], downscale_factor: int | None) -> DataparserOutputs:
    """The views of some photographs, in a frame that depends on the whole capture."""
    transform, scale = _normalisation(capture)
    views = [(photograph, source) for photograph in photographs for source in sources_of(photograph, downscale_factor)]
    poses = transform @ np.stack([photograph.camera_to_world for photograph, _ in views])
    poses[:, :, 3] *= scale
    times = [photograph.time for photograph, _ in views]
    metadata: dict[str, object] = {"sources": [source.to_plain() for _, source in views]}
    if len(capture.points):
        points = (capture.points @ transform[:, :3].T + transform[:, 3]) * scale
        metadata |= {"points3D_xyz": torch.tensor(points).float(), "points3D_rgb": torch.tensor(capture.colours)}
    if any(len(photograph.point_ids) for photograph in photographs):
        metadata["tracks"] = _tracks(views)
    if place := capture.georeference:
        origin = place.origin and [float(value) for value in place.origin]
        metadata["georeference"] = {"input_to_metres": place.input_to_metres.tolist(), "origin": origin}
    if capture.video_frames:
        metadata["video"] = {"path": str(capture.source), "frames": list(capture.video_frames)}
    if capture.rig_settings:
        metadata["rig"] = {"path": str(capture.source), "settings": list(capture.rig_settings)}
    return DataparserOutputs(
        image_filenames=[photograph.path for photograph, _ in views],
        cameras=pinhole_cameras(
            poses, [source.pinhole for _, source in views], None if None in times else torch.tensor(times)
        ),
        scene_box=SceneBox(torch.tensor([[-1.0, -1, -1], [1, 1, 1]])),
        metadata=metadata,
        # In double precision, or the way back to georeferenced coordinates would be metres out.
        dataparser_transform=torch.tensor(transform @ capture.input_to_world),
        dataparser_scale=scale,
    )


def _normalisation(capture: Capture) -> tuple[np.ndarray, float]:
    """Nerfstudio's turn, shift (together 3 × 4) and scale, with the shift made before its single precision."""
    poses = np.stack([photograph.camera_to_world for photograph in capture.photographs])
    centre = poses[:, :3, 3].mean(0)
    # The ups of a survey that is flown there and back can cancel out.
    has_up = np.linalg.norm(poses[:, :3, 1].mean(0)) > 1e-4
    opengl = torch.tensor(poses @ OPENCV_TO_OPENGL).float()
    _, turn = auto_orient_and_center_poses(opengl, "up" if has_up else "none", "none")
    # Rounding that leaves it not quite a rotation is multiplied by the coordinates on the way back.
    left, _, right = np.linalg.svd(turn[:, :3].double().numpy())
    rotation = left @ right
    scale = 1 / np.abs((poses[:, :3, 3] - centre) @ rotation.T).max()
    return np.column_stack([rotation, -rotation @ centre]), float(scale)


def _tracks(views: list[tuple[Photograph, Source]]) -> Tracks:
    rows = []
    for index, (photograph, source) in enumerate(views):
        rays = photograph.rays @ source.pinhole.rotation
        seen = source.pinhole.sees(rays)
        rows.append((photograph.point_ids[seen], np.full(seen.sum(), index), rays[seen, :2] / rays[seen, 2:]))
    point_ids, indices, points = (torch.from_numpy(np.concatenate(column)) for column in zip(*rows, strict=True))
    return Tracks(point_ids, indices, points.float())
