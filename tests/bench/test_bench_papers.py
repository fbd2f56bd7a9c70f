"""The paper's protocols, on small stand-ins in the data sets' layouts."""

import json
import pkgutil
import shutil
import sys
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision
from moving_scenes import write_video_rig
from PIL import Image
from scipy.ndimage import gaussian_filter
from torchmetrics.functional.image import learned_perceptual_image_patch_similarity, lpips

from lpm_nerfstudio import commands
from lpm_nerfstudio.bench import quality
from lpm_nerfstudio.bench.paper_scores import load_network, paper_scores
from lpm_nerfstudio.bench.protocol import SHIPPED, read_protocol
from lpm_nerfstudio.bench.speed.ns_train import ns_train
from lpm_nerfstudio.cli.main import main
from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.errors import UserError


@pytest.fixture
def untrained_networks(monkeypatch):
    """The real weights are hundreds of megabytes. One small filter stands in for each layer that LPIPS reads."""
    channels = {"vgg16": {0: 64, 4: 128, 9: 256, 16: 512, 23: 512}, "alexnet": {0: 64, 2: 192, 5: 384, 8: 256, 10: 256}}

    def features(name, pretrained):
        torch.manual_seed(0)
        layers, given = [torch.nn.ReLU()] * 30, 3
        for place, count in channels[name].items():
            layers[place], given = torch.nn.Conv2d(given, count, 1, stride=2), count
        return layers

    monkeypatch.setattr(lpips, "_get_tv_model_features", features)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs a shipped protocol for ten steps, in this process. Returns results.json, results.md and the trainers."""

    def train(command, log, environment):
        trainers.append(ns_train(command, lambda _: None))
        return commands.Usage(1, 1)

    def run(name, *flags):
        (tmp_path / "short.toml").write_text((SHIPPED / f"{name}.toml").read_text().replace("= 30000", "= 10"))
        monkeypatch.setattr(sys, "argv", ["ns-lpm", "bench", "quality", "short.toml", "--data", "scenes", *flags])
        main()
        results = tmp_path / "outputs/bench/short/results.md"
        return json.loads(results.with_suffix(".json").read_text()), results.read_text(), trainers

    trainers = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "run", train)
    monkeypatch.setattr(quality, "_train", lambda trials, *_: [*map(quality._result_of, trials)])  # on this thread
    monkeypatch.setattr(quality, "call", lambda name, *_, **arguments: pkgutil.resolve_name(name)(**arguments))
    return run


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("project"), views=9, width=98, height=74, points=200, supersampling=1)


def stand_in(project, folder, sizes):
    """With each folder of images resized as the data sets' are: rounded up, and the cameras left alone."""
    shutil.copytree(project, folder)
    for name, size in sizes.items():
        (folder / name).mkdir(exist_ok=True)
        for path in (project / "images").iterdir():
            Image.open(path).resize(size).save(folder / name / path.name)


def held_out(trainer):
    dataset = trainer.pipeline.datamanager.eval_dataset
    return [f"{path.parent.name}/{path.name}" for path in dataset.image_filenames], dataset.get_numpy_image(0).shape


@pytest.mark.slow
def test_mip_nerf_360_is_trained_on_its_own_reduced_images(bench, project, untrained_networks, tmp_path):
    for scene in "garden", "room":
        stand_in(project, tmp_path / "scenes" / scene, {"images_2": (49, 37), "images_4": (25, 19)})
    results, table, (garden, room) = bench("mipnerf360", "--scenes", "garden", "room", "--methods", "stock")
    assert held_out(garden) == (["images_4/00000.png", "images_4/00008.png"], (19, 25, 3))
    assert held_out(room) == (["images_2/00000.png", "images_2/00008.png"], (37, 49, 3))
    for run in results["runs"]:
        assert run["psnr"] == pytest.approx(run["ns_eval"]["psnr"], abs=0.01)
        assert run["ssim"] > run["ns_eval"]["ssim"] and run["lpips"] > 0
    assert "LPIPS (vgg)" in table and "27.47" not in table and "left out" in table

    shutil.rmtree(tmp_path / "scenes/room/images_2")
    with pytest.raises(SystemExit, match=r"needs .*room/images_2"):
        bench("mipnerf360", "--scenes", "room")


@pytest.mark.parametrize(("name", "scene"), [("tanks-and-temples", "truck"), ("deep-blending", "playroom")])
@pytest.mark.slow
def test_images_are_used_at_the_size_of_their_files(name, scene, bench, project, untrained_networks, tmp_path):
    stand_in(project, tmp_path / "scenes" / scene, {"images": (49, 37)})
    _, _, (trainer,) = bench(name, "--scenes", scene, "--methods", "lpm")
    assert held_out(trainer) == (["images/00000.png", "images/00008.png"], (37, 49, 3))


@pytest.mark.slow
def test_neural_3d_video_holds_out_fifty_frames_of_the_first_camera(bench, untrained_networks, tmp_path, monkeypatch):
    monkeypatch.setenv("LPM_CACHE_DIR", str(tmp_path / "cache"))
    write_video_rig(tmp_path / "scenes/sear_steak", numbers=(0, 1, 3), instants=52, width=48, height=32)
    _, table, (trainer,) = bench("neural-3d-video", "--scenes", "sear_steak", "--methods", "spacetime-off")
    assert held_out(trainer) == ([f"cam00/{frame:05}.jpg" for frame in range(50)], (16, 24, 3))
    assert "LPIPS (alex)" in table


def test_the_means_stand_beside_the_published_ones_and_scoring_is_resumed(bench, tmp_path, monkeypatch):
    def score(name, *_, config=None, network):
        if config and (attempts.append(config) or len(attempts) == 1):
            raise SystemExit("out of memory")
        return {"psnr": 20 + ("truck" in str(config)), "ssim": 0.5, "lpips": 0.25}

    def train(training, environment):
        trained.append(training)
        return dict.fromkeys(["psnr", "ssim", "gaussians", "train_seconds", "wall_seconds", "peak_bytes"], 1)

    attempts, trained = [], []
    monkeypatch.setattr(quality, "call", score)
    monkeypatch.setattr(commands.Training, "run", train)
    for scene in "truck", "train":
        (tmp_path / "scenes" / scene).mkdir(parents=True)
    with pytest.raises(SystemExit, match="out of memory"):
        bench("tanks-and-temples", "--methods", "paper")
    _, table, _ = bench("tanks-and-temples", "--methods", "paper")
    assert len(trained) == 2
    assert "| paper | 20.50 | 0.5000 | 0.2500 | 3DGS + LPM | 23.83 |" in " ".join(table.split())
    assert "2406.04251" in table


@pytest.mark.parametrize("cause", ["cannot be downloaded", "is damaged"])
def test_a_missing_network_is_named_before_any_training(cause, bench, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse)
    monkeypatch.setattr(torchvision.models, "vgg16", lambda weights: weights.get_state_dict())
    (tmp_path / "scenes/truck").mkdir(parents=True)
    if cause == "is damaged":
        (tmp_path / "hub/checkpoints").mkdir(parents=True)
        (tmp_path / "hub/checkpoints/vgg16-397923af.pth").write_text("<html>Please log in")
    with pytest.raises(SystemExit, match=rf"{cause}.*Fetch https://.*save it as .*hub/checkpoints/vgg16-397923af"):
        bench("tanks-and-temples", "--scenes", "truck")
    assert not list(tmp_path.rglob("config.yml"))


def test_scores_follow_the_rules_of_3dgs(untrained_networks):
    torch.manual_seed(0)
    photograph = torch.rand(20, 30, 3)
    rendered = (255 * (0.7 * photograph + 0.3 * torch.rand(20, 30, 3))).round() / 255
    scores = paper_scores(rendered + 0.001, photograph, load_network("vgg"))

    def blur(image):
        return gaussian_filter(image, 1.5, mode="constant", radius=5, axes=(0, 1))

    x, y = rendered.double().numpy(), photograph.double().numpy()
    product, squares = blur(x) * blur(y), blur(x) ** 2 + blur(y) ** 2
    structure = (2 * (blur(x * y) - product) + 9e-4) / (blur(x * x + y * y) - squares + 9e-4)
    assert scores["ssim"] == pytest.approx(((2 * product + 1e-4) / (squares + 1e-4) * structure).mean(), abs=1e-5)
    assert scores["psnr"] == pytest.approx(-10 * np.log10(np.mean((x - y) ** 2)), abs=1e-4)
    brighter_half = ((image.permute(2, 0, 1)[None] + 1) / 2 for image in (rendered, photograph))
    expected = learned_perceptual_image_patch_similarity(*brighter_half, "vgg", normalize=True)
    assert scores["lpips"] == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('"vgg"', '"resnet"', "'lpips' is missing or wrong"),
        ("bicycle = {", "bike = {", "unknown key 'bike' in per_scene"),
        ("psnr = 27.47", 'psnr = "good"', "'published' of the method 'stock'"),
        ('garden = { needs = "images_4" }', "garden = 4", "'garden' is missing or wrong"),
    ],
)
def test_a_bad_protocol_gets_one_message(right, wrong, message, tmp_path):
    (tmp_path / "mine.toml").write_text((SHIPPED / "mipnerf360.toml").read_text().replace(right, wrong))
    with pytest.raises(UserError, match=message):
        read_protocol(str(tmp_path / "mine.toml"))
