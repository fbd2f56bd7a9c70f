"""Binary glTF, with Khronos's KHR_gaussian_splatting."""

import json
import struct

import numpy as np
import torch

from lpm_nerfstudio.render.types import Gaussians

_EXTENSION = "KHR_gaussian_splatting"
_FLOAT, _ARRAY_BUFFER, _POINTS = 5126, 34962, 0
_TYPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4"}
_SH_C0 = 0.28209479177387814


def write_glb(gaussians: Gaussians) -> bytes:
    coefficients = torch.cat([gaussians.base_colours[:, None], gaussians.harmonics], dim=1)
    attributes = {
        "POSITION": gaussians.means,
        # Readers without the extension draw points of this colour, which glTF keeps linear.
        "COLOR_0": (0.5 + _SH_C0 * gaussians.base_colours).clamp(0, 1) ** 2.2,
        f"{_EXTENSION}:ROTATION": torch.nn.functional.normalize(gaussians.quats, dim=1).roll(-1, 1),
        f"{_EXTENSION}:SCALE": gaussians.scales,
        f"{_EXTENSION}:OPACITY": gaussians.opacities[:, None],
    }
    for degree in range(gaussians.sh_degree + 1):
        for index in range(2 * degree + 1):
            attributes[f"{_EXTENSION}:SH_DEGREE_{degree}_COEF_{index}"] = coefficients[:, degree**2 + index]
    binary, views, accessors = bytearray(), [], []
    for index, values in enumerate(attributes.values()):
        views.append(
            {"buffer": 0, "byteOffset": len(binary), "byteLength": 4 * values.numel(), "target": _ARRAY_BUFFER}
        )
        accessors.append(
            {"bufferView": index, "componentType": _FLOAT, "count": len(values), "type": _TYPES[values.shape[1]]}
        )
        binary += values.numpy().tobytes()
    accessors[0] |= {"min": gaussians.means.amin(0).tolist(), "max": gaussians.means.amax(0).tolist()}
    primitive = {
        "mode": _POINTS,
        "attributes": {name: index for index, name in enumerate(attributes)},
        "extensions": {_EXTENSION: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}},
    }
    document = {
        "asset": {"version": "2.0", "generator": "lpm-nerfstudio"},
        "extensionsUsed": [_EXTENSION],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": len(binary)}],
    }
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    header = struct.pack("<4sIII4s", b"glTF", 2, 28 + len(text) + len(binary), len(text), b"JSON")
    return b"".join([header, text, struct.pack("<I4s", len(binary), b"BIN"), binary])


def read_glb(contents: bytes) -> Gaussians:
    """Of a file that `write_glb` made."""
    (length,) = struct.unpack_from("<I", contents, 12)
    document = json.loads(contents[20 : 20 + length])
    floats = torch.from_numpy(np.frombuffer(contents, np.float32, offset=28 + length).copy())
    parts = floats.split([view["byteLength"] // 4 for view in document["bufferViews"]])
    means, _, quats, scales, opacities, *colours = (part.view(document["accessors"][0]["count"], -1) for part in parts)
    return Gaussians(means, quats.roll(1, 1), scales, opacities[:, 0], colours[0], torch.stack(colours, dim=1)[:, 1:])
