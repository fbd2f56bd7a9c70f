"""A capture in nerfstudio's terms."""

import numpy as np
import torch
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.scene_box import SceneBox

from lpm_nerfstudio.capture.images import read_header
from lpm_nerfstudio.capture.scene import Capture, Photograph
from lpm_nerfstudio.capture.sources import Source, sources_of
from lpm_nerfstudio.plugin.dataset import pinhole_cameras
from lpm_nerfstudio.views import Tracks


def outputs_of(
    capture: Capture, photographs: list[Photograph], downscale_factor: int | None, frame: tuple[np.ndarray, float]
) -> DataparserOutputs:
    """The views of some photographs. `frame` is the 3 × 4 transform and the scale into training's coordinates."""
    transform, scale = frame
    views = [(photograph, source) for photograph in photographs for source in sources_of(photograph, downscale_factor)]
    poses = transform @ np.stack([photograph.camera_to_world for photograph, _ in views])
    poses[:, :, 3] *= scale
    times = [photograph.time for photograph, _ in views]
    metadata: dict[str, object] = {"sources": [source.to_plain() for _, source in views]}
    if len(capture.points):
        points = capture.points @ (scale * transform[:, :3].T)
        points += scale * transform[:, 3]
        metadata |= {"points3D_xyz": torch.from_numpy(points).float(), "points3D_rgb": torch.tensor(capture.colours)}
    if (tracks := _tracks(views)) is not None:
        metadata["tracks"] = tracks
    metadata["exposures"] = [read_header(photograph.path).exposure for photograph, _ in views]
    if capture.misplaced:
        metadata["misplaced"] = [str(path) for path in capture.misplaced]
    if place := capture.georeference:
        origin = place.origin and [float(value) for value in place.origin]
        metadata["georeference"] = {"input_to_metres": place.input_to_metres.tolist(), "origin": origin}
    if any(photograph.video for photograph in photographs):
        metadata["videos"] = [photograph.video and str(photograph.video) for photograph, _ in views]
    if capture.rig_settings:
        metadata["rig"] = {"path": str(capture.source), "settings": list(capture.rig_settings)}
    centres = np.array([photograph.centre for photograph in capture.photographs])
    extent = torch.tensor(scale * np.abs(centres @ transform[:, :3].T + transform[:, 3]).max(0)).float().clamp(min=1)
    return DataparserOutputs(
        image_filenames=[photograph.path for photograph, _ in views],
        cameras=pinhole_cameras(
            poses, [source.pinhole for _, source in views], None if None in times else torch.tensor(times)
        ),
        scene_box=SceneBox(torch.stack([-extent, extent])),
        metadata=metadata,
        # In double precision, or the way back to georeferenced coordinates would be metres out.
        dataparser_transform=torch.tensor(transform @ capture.input_to_world),
        dataparser_scale=scale,
    )


def _tracks(views: list[tuple[Photograph, Source]]) -> Tracks | None:
    """None if most views share no point with another, as in models that are made from depth maps."""
    rows = []
    for index, (photograph, source) in enumerate(views):
        rays = photograph.rays @ source.pinhole.rotation
        seen = source.pinhole.sees(rays)
        rows.append((photograph.point_ids[seen], np.full(seen.sum(), index), rays[seen, :2] / rays[seen, 2:]))
    point_ids, indices, points = (torch.from_numpy(np.concatenate(column)) for column in zip(*rows, strict=True))
    linked = indices[point_ids.bincount()[point_ids] > 1].unique()
    photographs = {views[index][0].name for index in linked.tolist()}
    return (
        Tracks(point_ids, indices, points.float()) if 2 * len(photographs) >= len({p.name for p, _ in views}) else None
    )
