"""Plants faults in a capture of the still life, in place."""

import cv2
import numpy as np
from export_truth import colmap_model


def blur(capture, name, kernel):
    path = str(capture / "images" / name)
    cv2.imwrite(path, cv2.filter2D(cv2.imread(path), -1, kernel / kernel.sum()))


def substitute(capture, name):
    """A picture of something else takes the photograph's pose. It shares no feature with the others."""
    model, path = colmap_model(capture), str(capture / "images" / name)
    image = model.find_image_with_name(name)
    for observation in image.get_observation_point2D_idxs():
        model.delete_observation(image.image_id, observation)
    model.write(capture / "sparse/0")
    patches = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    cv2.imwrite(path, cv2.resize(patches, cv2.imread(path).shape[1::-1]))


def remove(capture, names):
    model = colmap_model(capture)
    for name in names:
        model.deregister_frame(model.find_image_with_name(name).frame_id)
        (capture / "images" / name).unlink()
    model.write(capture / "sparse/0")


def rename(capture, old, new):
    model = colmap_model(capture)
    model.find_image_with_name(old).name = new
    (capture / "images" / old).rename(capture / "images" / new)
    model.write(capture / "sparse/0")


def stain(capture, names, point, radius):
    """Paints a place on a surface red and blue in turn, which no scene can explain."""
    model = colmap_model(capture)
    for index, name in enumerate(names):
        path, pixel = str(capture / "images" / name), model.find_image_with_name(name).project_point(point)
        colour = (255, 0, 0) if index % 2 else (0, 0, 255)
        cv2.imwrite(path, cv2.circle(cv2.imread(path), pixel.round().astype(int).tolist(), radius, colour, -1))


def expose(capture, name, gain):
    path = str(capture / "images" / name)
    cv2.imwrite(path, cv2.convertScaleAbs(cv2.imread(path), alpha=gain))


def mask_a_person(capture, names):
    """Who is pure green, and stands at the left of every photograph."""
    (capture / "masks").mkdir()
    for name in names:
        image = cv2.imread(str(capture / "images" / name))
        mask = np.full(image.shape[:2], 255, np.uint8)
        image[10:60, 4:24], mask[10:60, 4:24] = (0, 255, 0), 0
        cv2.imwrite(str(capture / "images" / name), image)
        cv2.imwrite(str(capture / "masks" / name), mask)
