"""Copies COLMAP scenes with faults planted in their training views, for configs/faults.toml.

    python scripts/plant_faults.py SCENES/fox SCENES/snowmiku SCENES/bonsai --output-dir FAULTY
    ns-lpm bench quality faults --data FAULTY

Each copy is half the size and is named SCENE-FAULT. Held-out views, every eighth, stay clean.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch  # noqa: F401  Before pycolmap, whose own zlib would corrupt the heap.
from numpy.random import Generator
from scipy.spatial.transform import Rotation

import pycolmap  # isort: skip

from lpm_nerfstudio.capture.splits import HELD_OUT_EVERY

TURN_DEGREES = 0.2


def exposure(image: np.ndarray, random: Generator) -> np.ndarray:
    """Up to 0.7 stop either way, and 0.1 stop in each channel, applied to the light and not to the file's values."""
    light = np.where(image < 0.04045, image / 12.92, ((image + 0.055) / 1.055) ** 2.4)
    light = light * 2 ** (random.uniform(-0.7, 0.7) + random.uniform(-0.1, 0.1, 3))
    return np.where(light < 0.0031308, 12.92 * light, 1.055 * light.clip(0) ** (1 / 2.4) - 0.055)


def passers_by(image: np.ndarray, random: Generator) -> np.ndarray:
    """In 70% of the views, one to three patterned figures, boxes or soft shadows."""
    height, width = image.shape[:2]
    side = (height * width) ** 0.5
    for _ in range(random.integers(1, 4) if random.random() < 0.7 else 0):
        kind = random.choice(["figure", "figure", "box", "shadow"])
        size = side * random.uniform(0.08, 0.25), side * random.uniform(0.2, 0.55)
        box = (random.uniform(0, width), random.uniform(0, height)), size, random.normal(90 * (kind == "box"), 15)
        cover = np.zeros((height, width), np.float32)
        if kind == "box":
            cv2.fillConvexPoly(cover, cv2.boxPoints(box).astype(np.int32), (1,))
        else:
            cv2.ellipse(cover, box, (1,), -1)
        cover = cv2.GaussianBlur(cover, (0, 0), side * (0.01 if kind == "shadow" else 0.002))[..., None]
        pattern = random.uniform(0.1, 0.9, 3) + random.normal(0, 0.12, (*random.integers(6, 40, 2), 3))
        look = image * random.uniform(0.45, 0.7) if kind == "shadow" else cv2.resize(pattern, (width, height))
        image = image + cover * (look.clip(0, 1) - image)
    return image


def shake(image: np.ndarray, random: Generator) -> np.ndarray:
    """In 40% of the views, a slightly bent streak of 1 to 2.5% of the length, or in one of four a disc of half that."""
    if random.random() >= 0.4:
        return image
    length, angle = random.uniform(0.01, 0.025) * max(image.shape), random.uniform(0, np.pi)
    along = np.linspace(-0.5, 0.5, 400)
    path = length * np.exp(1j * angle) * (along + 1j * random.uniform(-0.5, 0.5) * along**2)
    if random.random() < 0.25:
        path = length / 4 * np.sqrt(along + 0.5) * np.exp(2.4j * np.arange(400))
    path -= path.mean()
    taps = np.arange(-np.ceil(length), np.ceil(length) + 1)[:, None]
    down, across = ((1 - np.abs(taps - part)).clip(0) for part in (path.imag, path.real))
    return cv2.filter2D(image, -1, down @ across.T / len(path))


PIXEL_FAULTS: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    "passers-by": passers_by,
    "shake": shake,
    "exposure": exposure,
}
CASES = {"clean": [], **{name: [name] for name in [*PIXEL_FAULTS, "poses"]}, "all": [*PIXEL_FAULTS, "poses"]}


def plant(scene: Path, output_dir: Path, cases: list[str], seed: int) -> None:
    model = pycolmap.Reconstruction(scene / "sparse" / "0")
    for camera in model.cameras.values():
        camera.rescale(camera.width // 2, camera.height // 2)
    views = sorted((model.image(each) for each in model.reg_image_ids()), key=lambda view: view.name)
    for index, view in enumerate(views):
        full = cv2.imread(str(scene / "images" / view.name), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        size = view.camera.width, view.camera.height
        clean = cv2.resize(full.astype(np.float32) / 255, size, interpolation=cv2.INTER_AREA)
        view.name = Path(view.name).with_suffix(".png").as_posix()
        scale = np.divide(size, full.shape[1::-1])
        for point in view.points2D:
            point.xy = point.xy * scale
        for case in cases:
            image = clean
            for number, (name, fault) in enumerate(PIXEL_FAULTS.items()):
                if name in CASES[case] and index % HELD_OUT_EVERY:
                    image = fault(image, np.random.default_rng([seed, number, index]))
            path = output_dir / f"{scene.name}-{case}" / "images" / view.name
            path.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(path), (255 * image.clip(0, 1)).round().astype(np.uint8))
    for case in cases:
        copy, folder = pycolmap.Reconstruction(model), output_dir / f"{scene.name}-{case}" / "sparse" / "0"
        turns = Rotation.from_rotvec(np.random.default_rng(seed).normal(0, TURN_DEGREES, (len(views), 3)), degrees=True)
        for index, view in enumerate(views):
            if "poses" in CASES[case] and index % HELD_OUT_EVERY:
                frame = copy.image(view.image_id).frame
                turn = pycolmap.Rigid3d(pycolmap.Rotation3d(turns[index].as_quat()), np.zeros(3))
                frame.rig_from_world = turn * frame.rig_from_world
        folder.mkdir(parents=True, exist_ok=True)
        copy.write(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", type=Path, nargs="+", help="folders with images/ and sparse/0/")
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for each in arguments.scenes:
        plant(each, arguments.output_dir, arguments.cases, arguments.seed)
