"""Finds a model that can be trusted. Cheap pairs and the usual lens come first, and more is spent where they fail."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pycolmap
from scipy.spatial import KDTree

from lpm_nerfstudio.capture.checks import MIN_IMAGES
from lpm_nerfstudio.capture.lens import LensKind
from lpm_nerfstudio.capture.poses import mapping
from lpm_nerfstudio.capture.poses.checks import check_motion, fault_of
from lpm_nerfstudio.capture.poses.features import Keypoints, find_keypoints, guess_cameras, keypoints_of
from lpm_nerfstudio.capture.poses.folds import EXACT, TOLERANCE, misplaced
from lpm_nerfstudio.capture.poses.localising import matches_to_points
from lpm_nerfstudio.capture.poses.matches import (
    Matches,
    epipolar_errors,
    groups_of,
    match,
    merged,
    verified,
    with_enough,
    without_repeats,
)
from lpm_nerfstudio.capture.poses.pairs import Pair, Retrieval, pair_of
from lpm_nerfstudio.capture.progress import in_parallel
from lpm_nerfstudio.capture.scene import Photograph
from lpm_nerfstudio.errors import UserError

FEW = 24
"""Up to this many photographs, every pair is matched."""
MORE_ALIKE, NEAREST = 6, 3
"""Further pairs: for a photograph that is not linked or placed, and for one that is placed."""
BRIDGING_ROUNDS = 3
MOST_PARTNERS = 10
"""A photograph that is not placed is matched with the points of so many that are."""
WEAK, MOST_WEAK = 100, 6
"""A photograph with fewer matches than this in its best pair gets more keypoints, but only so many do."""
ENOUGH_PLACED = 0.95
"""Of the photographs that overlap. Below it the next mapper has a try."""
WIDEST_PERSPECTIVE = 20
"""Millimetres, as on 35 mm film. A shorter lens may be a fisheye."""
KNOWN_ALIKE = 6
"""How many of the known photographs a new one is matched with."""

Mapper = Callable[[Sequence[Keypoints], Sequence[pycolmap.Camera], Matches], pycolmap.Reconstruction]


class ViewGraph:
    """The matches found so far, under one guess at the cameras."""

    def __init__(self, images: Sequence[Keypoints], cameras: list[pycolmap.Camera]) -> None:
        self.images, self.retrieval = list(images), Retrieval([image.descriptors for image in images])
        self.alike: Matches = {}
        self.use(cameras)
        self.add(set(combinations(range(len(images)), 2)) if len(images) <= FEW else self.retrieval.first_pairs())
        # Bursts of near copies, or rooms, may so far be matched only among themselves.
        for _ in range(BRIDGING_ROUNDS):
            groups = groups_of(len(images), self.distinct)
            self.bridge(np.flatnonzero(groups != np.bincount(groups).argmax()), groups)

    def strengthen(self) -> bool:
        """Looks more closely at the few photographs that hang by a thread, and at those that they hang on.
        False if there is nothing more to see."""
        everyone = range(len(self.images))
        best = {i: others[:2] for i, others in self.partners(everyone, everyone).items() if others}
        strengths = [(len(self.distinct.get(pair_of(i, two[0]), ())), i) for i, two in best.items()]
        weak = sorted((each for each in strengths if each[0] < WEAK), reverse=True)[:MOST_WEAK]
        pairs = {pair_of(j, k) for _, i in weak for j in (i, *best[i]) for k in best[j]}
        denser = {i: densely for pair in pairs for i in pair if (densely := self.images[i].densely)}
        for i, densely in denser.items():
            self.images[i] = densely()  # They begin with the same keypoints, so the other matches still hold.
        pairs = {pair for pair in pairs if denser.keys() & pair}
        self.alike = {pair: rows for pair, rows in self.alike.items() if pair not in pairs}
        self.add(pairs)
        return bool(pairs)

    def use(self, cameras: list[pycolmap.Camera]) -> None:
        self.cameras, self.inliers = cameras, verified(self.images, cameras, self.alike)
        self.distinct = without_repeats(self.images, self.inliers)

    def add(self, pairs: set[Pair]) -> None:
        if alike := match(self.images, pairs - self.alike.keys()):
            self.alike |= alike
            self.inliers |= verified(self.images, self.cameras, alike)
            self.distinct = without_repeats(self.images, self.inliers)

    def bridge(self, rows: np.ndarray, groups: np.ndarray) -> None:
        """Matches each of `rows` with more photographs outside its group."""
        self.add(self.retrieval.most_alike(rows.tolist(), MORE_ALIKE, groups, self.alike))

    def partners(self, rows: Collection[int], among: Collection[int]) -> dict[int, list[int]]:
        """For each of `rows`, those of `among` that it has been matched with, the best first."""
        partners: dict[int, list[int]] = {i: [] for i in rows}
        for pair in sorted(self.alike, key=lambda pair: (-len(self.distinct.get(pair, ())), -len(self.alike[pair]))):
            for one, other in pair, pair[::-1]:
                if one in partners and other in among:
                    partners[one].append(other)
        return partners

    @property
    def linked(self) -> int:
        """How many photographs the overlaps link into one."""
        return int(np.bincount(groups_of(len(self.images), self.inliers)).max())


@dataclass(frozen=True)
class Solution:
    model: pycolmap.Reconstruction
    misplaced: list[int]
    """The indices of the images that were cut out of it."""


def find_model(source: Path, images: Sequence[Keypoints], lens: LensKind) -> Solution:
    """Raises `UserError` if there is none to trust."""
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    guesses = _guesses(images, lens)
    graph = ViewGraph(images, guess_cameras(images, *guesses[0]))
    check_motion(source, graph.images, graph.cameras, graph.alike, graph.inliers)
    faults: list[str] = []
    best = Solution(pycolmap.Reconstruction(), [])
    for number, (kind, shared) in enumerate(guesses):
        if number:
            print(f"No good model yet. Trying {'a shared' if shared else 'for each image its own'} {kind} lens.")
            graph.use(guess_cameras(images, kind, shared))
        for model in _models(graph):
            solution = Solution(model, cut_folds(model, graph))
            if 2 * len(solution.misplaced) > model.num_reg_images():
                faults.append("it is folded, as happens when different places look alike")
            elif fault := fault_of(model, graph.distinct):
                faults.append(fault)
            else:
                best = max(best, solution, key=lambda each: each.model.num_reg_images())
                if not solution.misplaced and model.num_reg_images() >= ENOUGH_PLACED * graph.linked:
                    break
        if 2 * best.model.num_reg_images() > graph.linked:
            break
    if not best.model.num_reg_images():
        raise UserError(
            f"No model of {source} can be trusted: {faults[0]}. Take sharp pictures of a still scene from more "
            "places, without zooming, each sharing most of its view with the last."
        )
    mapping.paint(best.model, graph.images)
    return best


def place_among(source: Path, known: Sequence[Photograph], new: Sequence[Keypoints], lens: LensKind) -> Solution:
    """A model of the `new` images and then of the known, whose cameras stay as they are."""
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    old = in_parallel(keypoints_of, known, "Finding keypoints")
    kind = "fisheye" if lens == "auto" and all("FISHEYE" in each.lens.model for each in known) else lens
    cameras = guess_cameras(new, *_guesses(new, kind)[0])
    for number, (photograph, image) in enumerate(zip(known, old, strict=True), len(new) + 1):
        cameras.append(photograph.lens.resized(*image.size).camera)
        cameras[-1].camera_id = number
    graph = ViewGraph([*new, *old], cameras)
    graph.bridge(np.arange(len(new)), np.arange(len(cameras)) < len(new))
    model = mapping.model_of(graph.images, cameras, {i: each.camera_to_world for i, each in enumerate(known, len(new))})
    fixed = set(model.reg_image_ids())
    mapping.extend(model, graph.images, cameras, graph.distinct, fixed)
    complete(model, graph, fixed)
    mapping.add_lens_terms(model)
    mapping.adjust(model, fixed)
    wrong = cut_folds(model, graph, range(len(new), len(cameras)))
    if model.num_reg_images() == len(fixed):
        raise UserError(
            f"None of the new images of {source} can be placed among those of the run. Take them of the same, "
            "unchanged scene, and let some share most of their view with the earlier ones."
        )
    mapping.paint(model, graph.images)
    return Solution(model, wrong)


def most_alike_known(known: Sequence[Photograph], new: Sequence[Keypoints]) -> list[int]:
    """The indices of those that the new images are likely to overlap. A large run is only glanced at."""
    if len(known) <= KNOWN_ALIKE * len(new):
        return list(range(len(known)))
    glances = in_parallel(lambda each: keypoints_of(each, "quick"), known, "Looking through the run")
    glances += [find_keypoints(each.path, effort="quick") for each in new]
    is_new = np.arange(len(glances)) >= len(known)
    pairs = Retrieval([each.descriptors for each in glances]).most_alike(np.flatnonzero(is_new), KNOWN_ALIKE, is_new)
    return sorted({i for i, _ in pairs})


def _guesses(images: Sequence[Keypoints], lens: LensKind) -> list[tuple[LensKind, bool]]:
    """The kind of lens, and whether like images share one. They do not if EXIF was stripped from a mixed set."""
    if lens == "equirectangular" or (lens == "auto" and sum(image.wraps_round for image in images) > len(images) / 2):
        return [("equirectangular", True)]
    if lens == "auto" and np.median([image.header.focal_35mm or 0 for image in images]) < WIDEST_PERSPECTIVE:
        return [("perspective", True), ("fisheye", True), ("perspective", False)]
    kind = "perspective" if lens == "auto" else lens
    return [(kind, True), (kind, False)]


def _models(graph: ViewGraph) -> Iterator[pycolmap.Reconstruction]:
    def mappers() -> Iterator[Mapper]:
        yield mapping.incremental
        if graph.strengthen():
            yield mapping.incremental
        yield mapping.all_at_once
        yield partial(mapping.incremental, trust_exif=False)

    for mapper in mappers():
        model = mapper(graph.images, graph.cameras, graph.distinct)
        if model.num_reg_images() >= MIN_IMAGES:
            complete(model, graph)
            model = mapping.polished(model)
        yield model


def complete(model: pycolmap.Reconstruction, graph: ViewGraph, fixed: Collection[int] = ()) -> None:
    """Matches the pairs that the model says overlap, and more pairs for the images that it lacks. With poses to
    judge them by, the matches on repeating patterns come back."""
    posed = mapping.posed_keypoints(model, graph.images)
    is_placed = np.isin(np.arange(len(graph.images)), list(posed))
    graph.add(_neighbours(model))
    graph.bridge(np.flatnonzero(~is_placed), is_placed)
    matches = dict(graph.distinct)
    for (i, j), rows in graph.inliers.items():
        if i in posed and j in posed:
            distinct = matches.get((i, j), rows[:0])
            limits = np.where(np.isin(rows[:, 0], distinct[:, 0]), TOLERANCE, EXACT)
            matches[i, j] = rows[epipolar_errors(posed[i], posed[j], rows) < limits]
    matches = with_enough(matches.items())
    for lost, partners in graph.partners(np.flatnonzero(~is_placed).tolist(), posed).items():
        guess = graph.cameras[lost]
        camera = model.camera(guess.camera_id) if model.exists_camera(guess.camera_id) else guess
        for pair, rows in matches_to_points(model, graph.images, camera, lost, partners[:MOST_PARTNERS]).items():
            matches[pair] = merged(rows, matches.get(pair, rows[:0]))
    mapping.extend(model, graph.images, graph.cameras, matches, fixed)


def cut_folds(model: pycolmap.Reconstruction, graph: ViewGraph, trusted: Sequence[int] = ()) -> list[int]:
    """Removes the misplaced images, and gives their indices."""
    wrong = misplaced(mapping.posed_keypoints(model, graph.images), graph.distinct, trusted)
    mapping.remove(model, wrong)
    return wrong


def _neighbours(model: pycolmap.Reconstruction) -> set[Pair]:
    """Each camera with those that stand nearest and look most nearly the same way."""
    images = [model.image(i) for i in sorted(model.reg_image_ids())]
    centres = np.array([image.projection_center() for image in images])
    points = np.array([point.xyz for point in model.points3D.values()] or centres)
    depth = np.median(KDTree(centres).query(points)[0]) or 1
    places = np.hstack([centres / depth, [image.viewing_direction() for image in images]])
    nearest = KDTree(places).query(places, min(NEAREST + 1, len(images)))[1]
    indices = [image.image_id - 1 for image in images]
    return {pair_of(indices[i], indices[j]) for i, row in enumerate(nearest) for j in row if i != j}
