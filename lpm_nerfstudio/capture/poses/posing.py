"""From photographs alone to a capture. The model is kept in the cache."""

from dataclasses import replace
from pathlib import Path

from lpm_nerfstudio.capture.checks import MAX_UNPOSED_IMAGES, check_count
from lpm_nerfstudio.capture.colmap import capture_of
from lpm_nerfstudio.capture.colmap_files import load_model
from lpm_nerfstudio.capture.files import Finder, file_digest, key_of
from lpm_nerfstudio.capture.images import read_header
from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.capture.masks import mask_turns
from lpm_nerfstudio.capture.poses.keypoints import find_keypoints
from lpm_nerfstudio.capture.poses.search import find_model
from lpm_nerfstudio.capture.progress import in_parallel
from lpm_nerfstudio.capture.scene import Capture, Photograph, note
from lpm_nerfstudio.store import cached

VERSION = 6
"""Raise it when the same photographs would give another model."""


def posed(source: Path, images: dict[str, Path], folder: Path, lens: LensKind) -> Capture:
    """`images` by name. Their masks are looked for in `folder`. Messages name `source`."""
    check_count(source, len(images), MAX_UNPOSED_IMAGES)
    paths, names, finder = list(images.values()), {path: name for name, path in images.items()}, Finder()
    # A copy of a held-out photograph must not be trained on.
    originals: dict[str, Path] = {}
    for path, digest in zip(paths, in_parallel(file_digest, paths, "Reading photographs"), strict=True):
        originals.setdefault(digest, path)
    masks = {path: finder.mask(path, folder) for path in originals.values()}
    check_count(source, len(masks))

    def build(entry: Path) -> None:
        print(f"Finding the poses of {len(masks):,} images. They are kept for later runs.", flush=True)
        for path in masks:
            read_header(path)  # Whatever is no image, or too large, stops the run before the long part.
        images = in_parallel(lambda path: find_keypoints(path, masks[path]), list(masks), "Finding keypoints")
        find_model(source, images, lens).write_binary(entry)

    inputs = [(names[path], digest, (mask := masks[path]) and file_digest(mask)) for digest, path in originals.items()]
    model = load_model(cached("poses", key_of(VERSION, lens, inputs), build))
    capture = capture_of(model, source, {str(index): path for index, path in enumerate(masks)})
    placed = {each.path: _fitted(each, names[each.path], masks[each.path]) for each in capture.photographs}
    notes = note("Left out, because they are copies of others", [names[path] for path in paths if path not in masks])
    notes += note("Left out, because they overlap the rest too little", [names[p] for p in masks if p not in placed])
    return replace(capture, kind="photographs", photographs=list(placed.values()), notes=notes)


def _fitted(photograph: Photograph, name: str, mask: Path | None) -> Photograph:
    """The model is of the upright picture, at the size that its keypoints were found in."""
    header = read_header(photograph.path)
    turns = mask_turns(mask, header, posed_as_stored=False) if mask else 0
    return replace(photograph, name=name, lens=photograph.lens.resized(*header.size), mask=mask, mask_turns=turns)
