"""Plants faults in a capture of the still life, in place."""

import cv2
import numpy as np
from export_truth import colmap_model


def blur(capture, name, kernel):
    path = str(capture / "images" / name)
    cv2.imwrite(path, cv2.filter2D(cv2.imread(path), -1, kernel / kernel.sum()))


def turn(capture, name, degrees):
    """About the camera's own axes. Its observations go, since by them training would find the fault itself."""
    import pycolmap

    model = colmap_model(capture)
    image = model.find_image_with_name(name)
    for observation in image.get_observation_point2D_idxs():
        model.delete_observation(image.image_id, observation)
    turning = pycolmap.Rigid3d(pycolmap.Rotation3d(np.radians(degrees)), np.zeros(3))
    model.frame(image.frame_id).rig_from_world = turning * image.cam_from_world()
    model.write(capture / "sparse/0")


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
