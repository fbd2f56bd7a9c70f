"""From photographs alone to a capture, by themselves or among cameras that are known. Models are kept in the cache."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pycolmap

from lpm_nerfstudio.capture.checks import MAX_UNPOSED_IMAGES, check_count, check_most_images
from lpm_nerfstudio.capture.colmap import COLMAP_TO_WORLD, capture_of
from lpm_nerfstudio.capture.colmap_files import load_model
from lpm_nerfstudio.capture.files import Finder, file_digest, key_of
from lpm_nerfstudio.capture.images import read_header
from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.capture.masks import mask_turns
from lpm_nerfstudio.capture.poses.features import find_keypoints
from lpm_nerfstudio.capture.poses.folds import fingerprint
from lpm_nerfstudio.capture.poses.search import find_model, most_alike_known, place_among
from lpm_nerfstudio.capture.progress import in_parallel
from lpm_nerfstudio.capture.scene import Capture, Photograph, note
from lpm_nerfstudio.store import cached

VERSION = 8
"""Raise it when the same photographs would give another model."""


def posed(
    source: Path, images: dict[str, Path], folder: Path, lens: LensKind, known: Sequence[Photograph] = ()
) -> Capture:
    """`images` by name. Their masks are looked for in `folder`. Messages name `source`.

    The `known` photographs keep their cameras and are all in the result, which is then in their coordinates.
    """
    check_most_images(source, len(images), MAX_UNPOSED_IMAGES)
    finder, known_paths = Finder(), {each.path for each in known}
    names = {path: name for name, path in images.items() if path not in known_paths}
    fingerprints = in_parallel(fingerprint, known, "Reading photographs")
    # A copy of a held-out photograph must not be trained on.
    originals: dict[str, Path] = {}
    for path, digest in zip(names, in_parallel(file_digest, list(names), "Reading photographs"), strict=True):
        originals.setdefault(digest, path)
    for digest, *_ in fingerprints:
        originals.pop(digest, None)
    masks = {path: finder.mask(path, folder) for path in originals.values()}
    notes = note("Left out, because they are copies of others", [names[path] for path in names if path not in masks])
    if not known:
        check_count(source, len(masks))
    elif not masks:
        return Capture(source, "photographs", list(known), notes=notes)
    # Whatever is no image, or too large, stops the run here, before the long part.
    headers = {path: read_header(path) for path in masks}
    turns = {
        path: mask_turns(mask, headers[path], posed_as_stored=False) if mask else 0 for path, mask in masks.items()
    }

    def build(entry: Path) -> None:
        print(f"Finding the poses of {len(masks):,} images. They are kept for later runs.", flush=True)
        new = in_parallel(lambda path: find_keypoints(path, masks[path], turns[path]), list(masks), "Finding keypoints")
        used = most_alike_known(known, new)
        solution = place_among(source, [known[i] for i in used], new, lens) if known else find_model(source, new, lens)
        if known:
            solution.model.transform(pycolmap.Sim3d(COLMAP_TO_WORLD.T[:3]))  # Reading it turns it back.
        solution.model.write_binary(entry)
        (entry / "images.json").write_text(json.dumps({"known": used, "misplaced": solution.misplaced}), "utf-8")

    inputs = [(names[path], digest, (mask := masks[path]) and file_digest(mask)) for digest, path in originals.items()]
    entry = cached("poses", key_of(VERSION, lens, inputs, fingerprints), build)
    record = json.loads((entry / "images.json").read_text("utf-8"))
    paths = [*masks, *(known[index].path for index in record["known"])]
    capture = capture_of(load_model(entry), source, {str(index): path for index, path in enumerate(paths)})
    found = {each.path: each for each in capture.photographs}
    photographs = [_with_points(each, found.get(each.path)) for each in known] + [
        # The model is of the upright picture, at the size that its keypoints were found in.
        replace(
            each,
            name=names[path],
            lens=each.lens.resized(*headers[path].size),
            mask=masks[path],
            mask_turns=turns[path],
        )
        for path, each in found.items()
        if path in masks
    ]
    wrong = {paths[index] for index in record["misplaced"]}
    lost = [path for path in masks if path not in found]
    notes += note("Left out, because they overlap the rest too little", [names[p] for p in lost if p not in wrong])
    notes += note(
        "Left out, because their poses came out folded against the rest", [names[p] for p in lost if p in wrong]
    )
    to_world = np.eye(4) if known else capture.input_to_world
    return replace(
        capture,
        kind="photographs",
        photographs=photographs,
        input_to_world=to_world,
        notes=notes,
        poses_were_found=True,
    )


def _with_points(known: Photograph, found: Photograph | None) -> Photograph:
    seen = found or Photograph(known.name, known.path, known.lens, known.camera_to_world)
    return replace(known, point_ids=seen.point_ids, rays=seen.rays)
