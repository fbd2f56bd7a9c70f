"""CMU's Panoptic studio as Dynamic 3D Gaussians lays it out: `train_meta.json`, `test_meta.json` and `ims/`."""

from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from lpm_nerfstudio.capture.checks import check_most_images
from lpm_nerfstudio.capture.files import Finder, with_slashes
from lpm_nerfstudio.capture.lens import Lens
from lpm_nerfstudio.capture.scene import Capture, Photograph, skipped_note, without
from lpm_nerfstudio.capture.transforms import BAD_VALUE, blaming, describe_fault, pose_matrix, read_json
from lpm_nerfstudio.errors import UserError

LISTS = {"train": "train_meta.json", "test": "test_meta.json"}
_POINTS = "init_pt_cld.npz"


def is_panoptic(folder: Path) -> bool:
    return (folder / LISTS["train"]).is_file()


def read_panoptic(folder: Path, finder: Finder) -> Capture:
    """Each list has a row for every instant, and in it an entry for every camera."""
    photographs: dict[Path, Photograph] = {}
    absent, faults = [], {}
    for split, path in ((split, folder / name) for split, name in LISTS.items() if (folder / name).is_file()):
        with blaming(path):
            meta = read_json(path)
            check_most_images(path, sum(map(len, meta["fn"])))
            for time, cameras in enumerate(zip(meta["fn"], meta["k"], meta["w2c"], strict=True)):
                for name, matrix, pose in zip(*cameras, strict=True):
                    if not (image := finder.listed(folder / "ims", name)):
                        absent.append(name)
                        continue
                    try:
                        (fx, _, cx), (_, fy, cy), _ = np.array(matrix, float).tolist()
                        lens = Lens("PINHOLE", int(meta["w"]), int(meta["h"]), (fx, fy, cx, cy))
                        placed = Photograph(
                            with_slashes(name), image, lens, np.linalg.inv(pose_matrix(pose)), time=time
                        )
                        photographs[image] = replace(placed, splits=frozenset({split}))  # If in both, it is held out.
                    except BAD_VALUE as error:
                        faults[with_slashes(name)] = describe_fault(error)
    capture = Capture(folder / LISTS["train"], "Panoptic rig", list(photographs.values()), notes=skipped_note(absent))
    capture = without(capture, faults)
    return _with_points(capture, folder / _POINTS) if (folder / _POINTS).is_file() else capture


def _with_points(capture: Capture, path: Path) -> Capture:
    try:
        with np.load(path) as arrays:
            points, colours = arrays["data"][:, [0, 1, 2]], arrays["data"][:, [3, 4, 5]]
    except (BadZipFile, EOFError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is cut short or not a point cloud ({error}). Copy it again, or remove it.") from None
    colours = (255 * np.nan_to_num(colours).clip(0, 1)).round().astype(np.uint8)
    return replace(capture, points=points.astype(float), colours=colours, points_source=path)
