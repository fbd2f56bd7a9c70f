"""Prints the table of poses in docs/results.md: python scripts/measure_poses.py SCENES [CASE ...]"""

import argparse
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap
from PIL import Image
from scipy.ndimage import map_coordinates, zoom
from scipy.spatial.transform import Rotation

from lpm_nerfstudio.capture.files import photographs_in
from lpm_nerfstudio.capture.frame import up_direction
from lpm_nerfstudio.capture.layout import open_capture
from lpm_nerfstudio.capture.poses.folds import checked_for_folds
from lpm_nerfstudio.capture.poses.metres import read_gps

Centres = dict[Path, np.ndarray]
"""Of the cameras that were placed, by photograph."""
WITH_POSES = "bonsai", "fox", "herzjesu", "caliterra", "snowmiku", "fox-ngp", "lego"
MOST_MISS = 0.03
"""Of the ring's radius."""


def ours(folder: Path) -> Centres:
    return {each.path: each.centre for each in open_capture(folder).photographs}


def exhaustive(folder: Path) -> Centres:
    """pycolmap's defaults, with one camera and one thread."""
    database = folder.with_name("database.db")
    pycolmap.extract_features(database, folder, camera_mode="SINGLE", extraction_options={"num_threads": 1})
    pycolmap.match_exhaustive(database, matching_options={"num_threads": 1})
    models = pycolmap.incremental_mapping(database, folder, folder.parent, {"num_threads": 1, "random_seed": 0})
    model = max(models.values(), key=pycolmap.Reconstruction.num_reg_images)
    return {folder / image.name: image.projection_center() for image in map(model.image, model.reg_image_ids())}


def against_model(scene: Path, centres: Centres) -> str:
    model = pycolmap.Reconstruction(scene / "sparse/0")
    truth = {image.name: image.projection_center() for image in model.images.values()}
    ring = np.array([*truth.values()])
    radius = np.median(np.linalg.norm(ring - ring.mean(0), axis=1))
    found, true = np.array([*centres.values()]), np.array([truth[path.name] for path in centres])
    fit = pycolmap.estimate_sim3d_robust(found, true, {"max_error": MOST_MISS * radius, "random_seed": 0})
    misses = np.linalg.norm(fit["tgt_from_src"] * found - true, axis=1) / radius
    return f"worst {misses.max():.1%} of the radius out, {(misses > MOST_MISS).sum()} over {MOST_MISS:.0%}"


def against_gps(centres: Centres) -> str:
    """On the map. A phone that has no new fix repeats its last, and those photographs do not count."""
    fixes = {tuple(read_gps(path)[:2]): path for path in sorted(centres, reverse=True)}
    places = np.array([(*fix, 0) for fix in fixes])
    tracks = [centres[path] for path in fixes.values()], pycolmap.GPSTransform().ellipsoid_to_enu(places, *places[0])
    found, by_gps = (np.linalg.norm((track[-1] - track[0])[:2]) for track in tracks)
    return f"{found:.0f} m long, and {by_gps:.0f} m by GPS"


def find(paths: Sequence[Path], judge: Callable[[Centres], str], pose: Callable[[Path], Centres] = ours) -> str:
    """From copies, whose names sort in the order given."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "images")).mkdir()
        originals = {shutil.copyfile(path, folder / f"{i:04}{path.suffix}"): path for i, path in enumerate(paths)}
        start = time.process_time()
        centres = {originals[path]: centre for path, centre in pose(folder).items()}
        seconds = time.process_time() - start
    return f"{len(centres)} of {len(paths)} | {judge(centres)} | {seconds:.0f}"


def walk(count: int) -> str:
    """Synthetic, for the cost of a long capture: a shaky walk along a ribbed wall, in steps of a sixth of a picture."""
    generator, shape = np.random.default_rng(0), (300, 50 * count + 500)
    noise = [generator.random((shape[0] // n, shape[1] // n)) for n in (3, 10)]
    paint = 127 * sum(zoom(each, np.divide(shape, each.shape), order=1) for each in noise)
    rays = np.dstack([*np.meshgrid(np.arange(320) - 160, np.arange(240) - 120), np.full((240, 320), 300)])
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{i:04}.png") for i in range(count)]
        for i, path in enumerate(paths):
            x, y, z = np.moveaxis(rays @ Rotation.from_rotvec(generator.normal(0, 0.04, 3)).as_matrix(), 2, 0)
            spots = 150 + 300 * y / z, 250 + 50 * i + x / z * (300 + 40 * np.sin(10 * y / z))
            Image.fromarray(map_coordinates(paint, spots, order=1).astype(np.uint8)).save(path)
        return find(paths, lambda _: "")


def plant_fold(scene: Path, degrees: float = 20) -> str:
    """Turns the last third of the cameras about the vertical through the point that they all look at."""
    capture, turn = open_capture(scene), np.eye(4)
    photographs = capture.photographs
    across = np.array([each.camera_to_world[:3, :2].T for each in photographs])
    offsets = np.einsum("nij,nj->ni", across, [each.centre for each in photographs])
    middle = np.linalg.lstsq(across.reshape(-1, 3), offsets.ravel(), rcond=None)[0]
    turn[:3, :3] = Rotation.from_rotvec(degrees * up_direction(capture), degrees=True).as_matrix()
    turn[:3, 3] = middle - turn[:3, :3] @ middle
    moved = {each.path for each in photographs[-(len(photographs) // 3) :]}
    folded = [replace(p, camera_to_world=turn @ p.camera_to_world) if p.path in moved else p for p in photographs]
    start = time.process_time()
    named = set(checked_for_folds(replace(capture, photographs=folded, misplaced=())).misplaced)
    accused = f"{len(capture.misplaced) + len(capture.rejected)} accused before"
    found = f"{len(named & moved)} of {len(moved)} named, and {len(named - moved)} others"
    return f"{len(photographs)} | {accused}; {found} | {time.process_time() - start:.0f}"


def cases(scenes: Path) -> dict[str, Callable[[], str]]:
    bonsai, lund = list(photographs_in(scenes / "bonsai/images")), list(photographs_in(scenes / "lund"))
    thinned = partial(find, judge=partial(against_model, scenes / "bonsai"))
    return {
        **{f"bonsai/{step}": partial(thinned, bonsai[::step]) for step in (2, 3, 4, 6)},
        "bonsai/two-of-three": partial(thinned, [path for i, path in enumerate(bonsai[-252:]) if i % 3 < 2]),
        "bonsai/4-shuffled": partial(thinned, random.Random(0).sample(bonsai[::4], len(bonsai[::4]))),
        "bonsai/4-pycolmap": partial(thinned, bonsai[::4], pose=exhaustive),
        "lund": partial(find, lund, against_gps),
        "lund/reversed": partial(find, lund[::-1], against_gps),
        **{
            name: partial(find, list(photographs_in(scenes / name)), lambda _: "") for name in ("sacre-coeur", "banana")
        },
        **{f"walk/{count}": partial(walk, count) for count in (100, 300, 1000)},
        **{f"fold/{name}": partial(plant_fold, scenes / name) for name in WITH_POSES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("cases", nargs="*", help="such as bonsai/4, lund or fold/fox; by default all")
    options = parser.parse_args()
    measures = cases(options.scenes)
    print("| case | placed | poses | CPU seconds |\n|---|---|---|---|")
    for name in options.cases or measures:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["LPM_CACHE_DIR"] = cache
            print(f"| {name} | {measures[name]()} |", flush=True)


if __name__ == "__main__":
    main()
