"""A textured room with a few balls, ray traced through lenses that are written out here, not taken from COLMAP."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import plyfile
import pycolmap
from PIL import ExifTags, Image

HALF_ROOM = 4.0
BALLS = [((0, 0, 0), 0.7), ((1, 0.4, -0.6), 0.45), ((-0.8, -0.6, 0.5), 0.4)]


@dataclass(frozen=True)
class Optics:
    """One of COLMAP's models: OPENCV, OPENCV_FISHEYE (with k1 alone) or EQUIRECTANGULAR."""

    model: str = "OPENCV"
    width: int = 96
    height: int = 64
    params: tuple = (80.0, 78.0, 49.0, 31.0, 0, 0, 0, 0)

    def rays(self, pixels):
        if self.model == "EQUIRECTANGULAR":
            east, down = np.moveaxis((pixels / (self.width, self.height) - 0.5) * (2 * np.pi, np.pi), -1, 0)
            return np.stack([np.cos(down) * np.sin(east), np.sin(down), np.cos(down) * np.cos(east)], -1)
        fx, fy, cx, cy, *distortion = self.params
        plane = (pixels - (cx, cy)) / (fx, fy)
        if self.model == "OPENCV_FISHEYE":
            radius = angle = np.linalg.norm(plane, axis=-1, keepdims=True) + 1e-12
            for _ in range(20):
                angle = radius / (1 + distortion[0] * angle**2)
            return np.concatenate([plane / radius * np.sin(angle), np.cos(angle)], -1)
        plane = cv2.undistortPoints(plane.reshape(-1, 1, 2), np.eye(3), np.array(distortion, float))
        return np.concatenate([plane.reshape(pixels.shape), np.ones_like(pixels[..., :1])], -1)


def pinhole(width, height, focal):
    return Optics("OPENCV", width, height, (focal, focal, width / 2, height / 2, 0, 0, 0, 0))


def look_at(eye, target=(0, 0, 0)):
    """Camera to world, OpenCV's way, in a world with z up."""
    forward = np.subtract(target, eye) / np.linalg.norm(np.subtract(target, eye))
    right = np.cross(forward, (0, 0, 1)) / np.linalg.norm(np.cross(forward, (0, 0, 1)))
    return np.vstack([np.column_stack([right, np.cross(forward, right), forward, eye]), (0, 0, 0, 1)])


def arc(count, degrees=80):
    angles = np.radians(np.linspace(0, degrees, count))
    return [
        look_at((2.8 * np.cos(a), 2.8 * np.sin(a), 0.6 + 0.4 * np.sin(5 * a)), (0, 0.3 * np.cos(7 * a), 0))
        for a in angles
    ]


def trace(origin, rays):
    """Where each ray first meets the scene."""
    rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        distance = np.abs((np.copysign(HALF_ROOM, rays) - origin) / rays).min(-1)
        for centre, radius in BALLS:
            along = rays @ (centre - origin)
            entry = along - np.sqrt(along**2 - np.sum((centre - origin) ** 2) + radius**2)
            distance = np.where(entry > 0, np.minimum(distance, entry), distance)
    return origin + rays * distance[..., None]


@cache
def _noise(seed):
    return np.random.default_rng(seed).uniform(-1, 1, (512, 512, 3)).astype(np.float32)


def colour(points, detail=1, seed=0):
    """Smooth noise. With more `detail` it has finer octaves, for SIFT."""
    total = 0
    for octave in range(detail):
        for axes in ([[1, 0.2], [0.3, 0.7], [-0.2, 0.6]], [[0.1, 0.3], [1, -0.4], [0.2, 0.9]]):
            where = (points @ np.array(axes) * 1.3 * 2**octave + 200 + 17 * octave + 90 * axes[0][0]) % 512
            total = total + cv2.remap(_noise(seed), where.astype(np.float32), None, cv2.INTER_CUBIC)
    return (128 + 70 * total / detail**0.5).clip(0, 255).round().astype(np.uint8)


def pixel_grid(width, height):
    return np.stack(np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5), -1)


def photograph(optics, pose, detail=1, seed=0):
    rays = optics.rays(pixel_grid(optics.width, optics.height)) @ pose[:3, :3].T
    return colour(trace(pose[:3, 3], rays), detail, seed)


@dataclass
class Shot:
    name: str
    optics: Optics
    pose: np.ndarray
    pixels: np.ndarray


def shots(count=9, optics=Optics(), detail=1, degrees=80):
    poses = arc(count, degrees)
    return [Shot(f"{i:03}.png", optics, pose, photograph(optics, pose, detail)) for i, pose in enumerate(poses)]


def save_images(folder, taken, **options):
    for shot in taken:
        (folder / shot.name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(shot.pixels).save(folder / shot.name, **options)
    return folder


def save_turned(path, pixels, turns):
    """Stored so that a viewer has to turn it `turns` quarters clockwise, and marked so in EXIF."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = (1, 6, 3, 8)[turns]
    options = {".jpg": {"quality": 98, "subsampling": 0}, ".heic": {"quality": -1, "chroma": 444}}
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rot90(pixels, turns)).save(path, exif=exif.tobytes(), **options.get(path.suffix.lower(), {}))


def save_model(folder, taken, text=False, shift=(0, 0, 0)):
    """Written by pycolmap. Ids run against the names, and each image has 20 points, which the next may see too."""
    model, cameras, earlier = pycolmap.Reconstruction(), {}, {}
    for number, shot in enumerate(reversed(taken), 1):
        optics = shot.optics
        if optics not in cameras:
            cameras[optics] = len(cameras) + 1
            model.add_camera_with_trivial_rig(pycolmap.Camera(camera_id=cameras[optics], **vars(optics)))
        pixels = np.random.default_rng(number).uniform(0.3, 0.7, (20, 2)) * (optics.width, optics.height)
        points = trace(shot.pose[:3, 3], optics.rays(pixels) @ shot.pose[:3, :3].T)
        shared = {}
        for point_id, point in earlier.items():
            pixel = model.camera(cameras[optics]).img_from_cam((point - shot.pose[:3, 3]) @ shot.pose[:3, :3])
            is_hidden = not np.allclose(trace(shot.pose[:3, 3], point - shot.pose[:3, 3]), point)
            if pixel is not None and not is_hidden and np.abs(pixel / (optics.width, optics.height) - 0.5).max() < 0.4:
                shared[point_id] = pixel
        image = pycolmap.Image(shot.name, np.vstack([pixels, *shared.values()]), cameras[optics], number)
        placed = np.column_stack([shot.pose[:3, :3], shot.pose[:3, 3] + shift])
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(placed).inverse())
        for index, point_id in enumerate(shared, len(pixels)):
            model.add_observation(point_id, pycolmap.TrackElement(number, index))
        earlier = {
            model.add_point3D(point + shift, pycolmap.Track([pycolmap.TrackElement(number, index)]), rgb): point
            for index, (point, rgb) in enumerate(zip(points, colour(points[None])[0], strict=True))
        }
    folder.mkdir(parents=True, exist_ok=True)
    (model.write_text if text else model.write_binary)(folder)
    return folder


def surface_points(taken):
    pixels = np.random.default_rng(0).random((len(taken), 300, 2))
    return np.concatenate(
        [
            trace(s.pose[:3, 3], s.optics.rays(each * (s.optics.width, s.optics.height)) @ s.pose[:3, :3].T)
            for s, each in zip(taken, pixels, strict=True)
        ]
    )


def save_ply(path, points, colours=None):
    columns = [*points.T, *([] if colours is None else colours.T)]
    rows = np.rec.fromarrays(columns, names=["x", "y", "z", "red", "green", "blue"][: len(columns)])
    path.parent.mkdir(parents=True, exist_ok=True)
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "vertex")]).write(path)


def save_project(folder, taken, model="sparse/0", **options):
    save_images(folder / "images", taken)
    save_model(folder / model, taken, **options)
    return folder


# ns-process-data turns COLMAP's world like this, and records that it has.
APPLIED = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


def camera_list(taken, prefix="images/"):
    """The content of a transforms.json, with intrinsics on each frame."""
    frames = []
    for shot in taken:
        fisheye = shot.optics.model == "OPENCV_FISHEYE"
        names = ("fl_x", "fl_y", "cx", "cy", "k1", "k2", *(("k3", "k4") if fisheye else ("p1", "p2")))
        matrix = APPLIED @ shot.pose @ np.diag([1, -1, -1, 1])
        frame = {"file_path": prefix + shot.name, "transform_matrix": matrix.tolist()}
        panorama = (shot.optics.height, shot.optics.height, shot.optics.width / 2, shot.optics.height / 2)
        intrinsics = dict(zip(names, shot.optics.params if len(shot.optics.params) > 2 else panorama, strict=False))
        frames.append(frame | intrinsics | {"w": shot.optics.width, "h": shot.optics.height})
    return {"camera_model": taken[0].optics.model, "applied_transform": APPLIED[:3].tolist(), "frames": frames}


def save_json(path: Path, content, encoding="utf-8"):
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding)
    return path


def centre_error(found, true):
    """The worst distance between two sets of camera centres once aligned, as a share of their spread."""
    found, true = np.array(found), np.array(true)
    return (
        np.linalg.norm(pycolmap.estimate_sim3d(found, true) * found - true, axis=1).max() / np.ptp(true, axis=0).max()
    )
