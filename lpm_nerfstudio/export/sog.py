"""PlayCanvas's SOG, version 2: a zip of lossless WebP images with a pixel for each Gaussian.

https://developer.playcanvas.com/user-manual/gaussian-splatting/formats/sog/
"""

import io
import json
import math
import zipfile

import numpy as np
import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from lpm_nerfstudio.render.types import Gaussians

_FIRST_QUAT_TAG = 252
_OTHER_COMPONENTS = torch.tensor([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])
_PALETTE_COLUMNS, _LARGEST_PALETTE = 64, 2**16
_GAUSSIANS_PER_ENTRY = 3
_HARMONIC_CODEBOOK = torch.arange(-128, 128) / 64
"""Steps this coarse cost no quality, and the image compresses better when few values are used."""
_GROUPS, _ITERATIONS = 256, 4


def write_sog(gaussians: Gaussians, importance: Float[Tensor, " gaussians"]) -> bytes:
    """Gaussians of more `importance` keep their harmonics more exactly. Neighbours should come together."""
    count, degree = len(gaussians), gaussians.sh_degree
    width = 4 * math.ceil(math.sqrt(count) / 4)
    logs = gaussians.means.sign() * gaussians.means.abs().double().log1p()
    low, high = logs.amin(0), logs.amax(0)
    positions = (65535 * (logs - low) / (high - low).clamp(min=1e-30)).round().long()
    log_scales = gaussians.log_scales
    scale_codebook, colour_codebook = (_codebook(values, importance) for values in (log_scales, gaussians.base_colours))
    opacities = (255 * gaussians.opacities[:, None]).round()
    pixels = {
        "means_l": positions % 256,
        "means_u": positions // 256,
        "quats": _packed_quats(gaussians.quats),
        "scales": _nearest(scale_codebook, log_scales),
        "sh0": torch.cat([_nearest(colour_codebook, gaussians.base_colours), opacities], dim=1),
    }
    images = {f"{name}.webp": _webp(values, width) for name, values in pixels.items()}
    meta = {
        "version": 2,
        "asset": {"generator": "lpm-nerfstudio"},
        "count": count,
        "means": {"mins": low.tolist(), "maxs": high.tolist(), "files": ["means_l.webp", "means_u.webp"]},
        "scales": {"codebook": scale_codebook.tolist(), "files": ["scales.webp"]},
        "quats": {"files": ["quats.webp"]},
        "sh0": {"codebook": colour_codebook.tolist(), "files": ["sh0.webp"]},
    }
    if degree:
        palette, labels = _palette(gaussians.harmonics.flatten(1), importance)
        entries = _nearest(_HARMONIC_CODEBOOK, palette).reshape(-1, 3)
        files = {
            "shN_centroids.webp": _webp(entries, _PALETTE_COLUMNS * gaussians.harmonics.shape[1]),
            "shN_labels.webp": _webp(torch.stack([labels % 256, labels // 256, 0 * labels], dim=1), width),
        }
        images |= files
        meta["shN"] = {
            "count": len(palette),
            "bands": degree,
            "codebook": _HARMONIC_CODEBOOK.tolist(),
            "files": [*files],
        }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, contents in images.items():
            archive.writestr(zipfile.ZipInfo(name), contents)
        archive.writestr(zipfile.ZipInfo("meta.json"), json.dumps(meta), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def read_sog(contents: bytes) -> Gaussians:
    archive = zipfile.ZipFile(io.BytesIO(contents))
    meta = json.loads(archive.read("meta.json"))

    def pixels(name: str, count: int | None = meta["count"]) -> Int[Tensor, "pixels 4"]:
        image = Image.open(io.BytesIO(archive.read(f"{name}.webp"))).convert("RGBA")
        return torch.from_numpy(np.array(image, np.int64)).flatten(0, 1)[:count]

    def looked_up(part: str, labels: Tensor) -> Tensor:
        return torch.tensor(meta[part]["codebook"])[labels[:, :3]]

    low, high = (torch.tensor(meta["means"][end], dtype=torch.double) for end in ("mins", "maxs"))
    logs = low.lerp(high, (pixels("means_l") + 256 * pixels("means_u"))[:, :3].double() / 65535)
    colours, harmonics = pixels("sh0"), torch.zeros(meta["count"], 0, 3)
    if "shN" in meta:
        degree, labels = meta["shN"]["bands"], pixels("shN_labels")
        palette = looked_up("shN", pixels("shN_centroids", None)).view(-1, degree * (degree + 2), 3)
        harmonics = palette[labels[:, 0] + 256 * labels[:, 1]]
    means, scales = (logs.sign() * logs.abs().expm1()).float(), looked_up("scales", pixels("scales")).exp()
    quats = _unpacked_quats(pixels("quats"))
    return Gaussians(means, quats, scales, colours[:, 3] / 255, looked_up("sh0", colours), harmonics)


def _webp(pixels: Tensor, width: int) -> bytes:
    """The last row is padded."""
    rows = torch.nn.functional.pad(pixels.byte(), (0, 0, 0, -len(pixels) % width)).view(-1, width, pixels.shape[1])
    Image.fromarray(rows.numpy()).save(buffer := io.BytesIO(), "WEBP", lossless=True, exact=True, quality=20, method=1)
    return buffer.getvalue()


def _packed_quats(quats: Float[Tensor, "gaussians 4"]) -> Tensor:
    """The three smallest components, and which one was left out."""
    quats = torch.nn.functional.normalize(quats, dim=1)
    largest = quats.abs().argmax(1, keepdim=True)
    others = quats.gather(1, _OTHER_COMPONENTS[largest[:, 0]]) * quats.gather(1, largest).sign()
    return torch.cat([(255 * (others / math.sqrt(2) + 0.5)).round(), _FIRST_QUAT_TAG + largest], dim=1)


def _unpacked_quats(pixels: Int[Tensor, "gaussians 4"]) -> Float[Tensor, "gaussians 4"]:
    others = (pixels[:, :3] / 255 - 0.5) * math.sqrt(2)
    largest = (1 - others.square().sum(1, keepdim=True)).clamp(min=0).sqrt()
    return largest.repeat(1, 4).scatter(1, _OTHER_COMPONENTS[pixels[:, 3] - _FIRST_QUAT_TAG], others)


def _codebook(values: Float[Tensor, "gaussians 3"], weights: Tensor) -> Float[Tensor, "256"]:
    """Levels as dense as the cube root of the values' density, which gives the least squared error."""
    counts, edges = np.histogram(
        values.double().numpy(), 1024, weights=weights.sqrt()[:, None].expand_as(values).numpy()
    )
    shares = np.cumsum([0, *np.cbrt(counts + 1e-9 * counts.max() + 1e-30)])
    return torch.from_numpy(np.interp(np.linspace(0, shares[-1], 256), shares, edges)).float()


def _nearest(codebook: Float[Tensor, "256"], values: Tensor) -> Tensor:
    return torch.bucketize(values.contiguous(), (codebook[1:] + codebook[:-1]) / 2)


def _palette(rows: Float[Tensor, "gaussians values"], weights: Tensor) -> tuple[Tensor, Int[Tensor, " gaussians"]]:
    """Entries that the Gaussians share, and each one's label. Clustering in two levels keeps the time linear."""
    size = min(max(len(rows) // _GAUSSIANS_PER_ENTRY, 4 * _GROUPS), _LARGEST_PALETTE - _GROUPS)
    if len(rows) <= size:
        return rows, torch.arange(len(rows))
    weights = weights.double() / weights.max().clamp(min=1e-30) + 1e-12
    centres, groups = _k_means(rows, weights, _GROUPS)
    errors = weights * (rows - centres[groups]).square().sum(1) + 1e-30
    needs = groups.bincount(errors.sqrt())
    entries, labels, used = [], torch.empty_like(groups), 0
    for members, need in zip(groups.argsort(stable=True).split(groups.bincount().tolist()), needs, strict=True):
        if len(members):
            count = int((size * need / needs.sum()).ceil().clamp(max=4 * _GROUPS))
            centres, within = _k_means(rows[members], weights[members], count)
            entries.append(centres)
            labels[members], used = used + within, used + len(centres)
    return torch.cat(entries), labels


def _k_means(rows: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Starts from the rows that would cost the most to get wrong."""
    costs = weights * (rows - rows.mean(0)).square().sum(1)
    centres = rows[costs.topk(min(count, len(rows))).indices]
    for _ in range(_ITERATIONS):
        halves = centres.square().sum(1) / 2
        labels = torch.cat([torch.addmm(halves, part, centres.T, alpha=-1).min(1).indices for part in rows.split(4096)])
        totals = labels.bincount(weights, len(centres))[labels]
        centres = torch.zeros_like(centres).index_add_(0, labels, rows * (weights / totals).float()[:, None])
    return centres, labels
