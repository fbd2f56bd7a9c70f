"""What we draw in the viewer's 3D scene, and where we take its camera."""

import math
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import combinations, product
from typing import Literal, cast

import numpy as np
import torch
import trimesh
from jaxtyping import Bool, Float
from nerfstudio.viewer.viewer import VISER_NERFSTUDIO_SCALE_RATIO
from torch import Tensor
from viser import ClientHandle, MeshHandle, SceneNodeHandle, SceneNodePointerEvent, ViserServer

from lpm_nerfstudio.density.lpm import Round
from lpm_nerfstudio.plugin.pictures import Colour
from lpm_nerfstudio.plugin.viewer.outputs import VIEW_COLOURS, error_colours
from lpm_nerfstudio.subject import Box
from lpm_nerfstudio.views import Views
from lpm_nerfstudio.zones.zones import Zones

Pose = Float[np.ndarray, "2 3"]
"""Where a browser's camera stands, and the point that it looks at and orbits. In the viewer's units."""

_CHANGES = {"densified": (64, 220, 90), "inserted": (64, 220, 90), "reset": (70, 150, 255), "pruned": (255, 50, 50)}
_SELECTED, _OUTLINE = (255, 140, 0), (255, 211, 105)
_MOST_POINTS = 5000  # of each kind
_POINT_SIZE = 0.08
_BALL = trimesh.creation.icosphere(subdivisions=1)
_FLIGHT_FRAMES, _FLIGHT_SECONDS = 12, 0.5
_ZONE_SHARE = 0.25  # of the picture's height, at the end of a flight


def in_viewer(lengths: Tensor) -> np.ndarray:
    return VISER_NERFSTUDIO_SCALE_RATIO * lengths.numpy(force=True).astype(float)


def inside(box: Box | None, points: Float[Tensor, "points 3"]) -> Bool[Tensor, " points"]:
    return torch.ones_like(points[:, 0], dtype=torch.bool) if box is None else box.contains(points)


def pose_of(client: ClientHandle) -> Pose:
    return np.stack([client.camera.position, client.camera.look_at])


def set_pose(client: ClientHandle, pose: Pose) -> None:
    with client.atomic():
        client.camera.position, client.camera.look_at = pose


def fly(client: ClientHandle, destination: Pose) -> None:
    for pose in np.linspace(pose_of(client), destination, _FLIGHT_FRAMES + 1)[1:]:
        set_pose(client, pose)
        time.sleep(_FLIGHT_SECONDS / _FLIGHT_FRAMES)


def subject_pose(subject: Box, views: Views, fov: float) -> Pose:
    """On the line from the camera that aims at the subject best, as near as fills the picture."""
    centre = views.centres.new_tensor(subject.centre)
    view = torch.cosine_similarity(centre - views.centres, views.rotations[:, 2]).argmax()
    radius = VISER_NERFSTUDIO_SCALE_RATIO * math.hypot(*subject.size) / 2
    return _approach(in_viewer(views.centres[view]), in_viewer(centre), radius / math.sin(fov / 2))


def zone_pose(zones: Zones, zone: int, views: Views, fov: float) -> Pose:
    """Close to the zone, just beside the line to the camera that found it, along which nothing hides it."""
    found, matched = (in_viewer(views.centres[sight.view_ids[zone]]) for sight in zones.sights)
    distance = float(in_viewer(zones.surfaces.radii[zone])) / (_ZONE_SHARE * math.tan(fov / 2))
    return _approach(0.85 * found + 0.15 * matched, in_viewer(zones.surfaces.centres[zone]), distance)


def _approach(camera: np.ndarray, target: np.ndarray, distance: float) -> Pose:
    """Always ahead of the camera, whose thumbnail would be in the way."""
    share = np.clip(distance / np.linalg.norm(camera - target), 0.1, 0.9)
    return np.stack([target + share * (camera - target), target])


def _rods(segments: list[tuple[np.ndarray, np.ndarray]], radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Vertices and faces. Viser 0.2.7 has no call for lines."""
    rods = [trimesh.creation.cylinder(radius, segment=ends, sections=4) for ends in segments]
    mesh = cast(trimesh.Trimesh, trimesh.util.concatenate(rods))
    return mesh.vertices, mesh.faces


class CropOutline:
    def __init__(self, server: ViserServer) -> None:
        self._scene, self._lock = server.scene, threading.Lock()
        self._node: MeshHandle | None = None

    def show(self, box: Box | None) -> None:
        with self._lock:
            if box is not None and min(box.size) > 0:
                signs = np.array(list(product((-0.5, 0.5), repeat=3)))
                corners = VISER_NERFSTUDIO_SCALE_RATIO * (box.centre + (signs * box.size) @ box.axes.T)
                edges = [(corners[a], corners[b]) for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1]
                rods = _rods(edges, 0.004 * float(np.linalg.norm(corners[0] - corners[-1])))
                self._node = self._scene.add_mesh_simple("/crop_outline", *rods, color=_OUTLINE)
            elif self._node is not None:
                self._node.remove()
                self._node = None


class ZoneMarkers:
    def __init__(self, server: ViserServer, on_click: Callable[[int, SceneNodePointerEvent], None]) -> None:
        """`on_click` takes a zone's place among the listed."""
        self._scene, self._on_click = server.scene, on_click
        self._nodes: dict[str, SceneNodeHandle] = {}

    def show_round(self, shown: Round, listed: list[int], box: Box | None) -> None:
        """Each listed zone is a ball that can be clicked. The others are dots."""
        zones = shown.zones
        colours = (255 * error_colours(zones.errors)).byte().cpu() if zones else torch.empty(0, 3, dtype=torch.uint8)
        nodes = self._dots("zones", zones.surfaces.centres, colours, "circle", box)
        for name, colour in _CHANGES.items():
            positions = getattr(shown, name)
            nodes |= self._dots(name, positions, colours.new_tensor(colour).expand(len(positions), 3), "diamond", box)
        for place, zone in enumerate(listed):
            name = f"zone_{place + 1}"
            nodes[name] = ball = self._ball(name, zones, zone, tuple(colours[zone].tolist()))
            ball.on_click(partial(self._on_click, place))
        self._keep_only(nodes)

    def show_zone(self, zones: Zones, zone: int, views: Views) -> None:
        """The zone on its surface, and a line to each of its two cameras."""
        nodes: dict[str, SceneNodeHandle] = {"zone": self._ball("zone", zones, zone, _SELECTED)}
        centre, radius = in_viewer(zones.surfaces.centres[zone]), float(in_viewer(zones.surfaces.radii[zone]))
        for name, sight, colour in zip(("found", "matched"), zones.sights, VIEW_COLOURS, strict=True):
            rods = _rods([(centre, in_viewer(views.centres[sight.view_ids[zone]]))], 0.02 * radius)
            nodes[name] = self._scene.add_mesh_simple(f"/lpm/{name}", *rods, color=colour)
        self._keep_only(nodes)

    def clear(self) -> None:
        self._keep_only({})

    def _keep_only(self, nodes: dict[str, SceneNodeHandle]) -> None:
        """A node that was drawn again has replaced its namesake."""
        for name in self._nodes.keys() - nodes.keys():
            self._nodes[name].remove()
        self._nodes = nodes

    def _ball(self, name: str, zones: Zones, zone: int, colour: Colour) -> MeshHandle:
        vertices = in_viewer(zones.surfaces.centres[zone]) + in_viewer(zones.surfaces.radii[zone]) * _BALL.vertices
        return self._scene.add_mesh_simple(f"/lpm/{name}", vertices, _BALL.faces, color=colour, wireframe=True)

    def _dots(
        self, name: str, points: Tensor, colours: Tensor, shape: Literal["circle", "diamond"], box: Box | None
    ) -> dict[str, SceneNodeHandle]:
        kept = inside(box, points).nonzero()[:, 0].cpu()
        if not len(kept):
            return {}
        kept = kept[:: math.ceil(len(kept) / _MOST_POINTS)]
        cloud = in_viewer(points[kept]), colours[kept].numpy()
        return {name: self._scene.add_point_cloud(f"/lpm/{name}", *cloud, point_size=_POINT_SIZE, point_shape=shape)}
