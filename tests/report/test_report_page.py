"""`ns-lpm report` on a clean capture and on four with planted faults, read in a browser."""

import copy
import io
import json
import os
import shutil
from dataclasses import replace
from urllib.request import urlopen

import numpy as np
import pytest
import report_faults as plant
from export_runs import ns_lpm, refusal, train
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.plugin.methods import splatfacto_lpm
from lpm_nerfstudio.report import command

pytestmark = pytest.mark.slow

VIEWS, STEPS = 32, 300
MARKUP = "00005<img_src=x><script>alert(1)&amp;\"'{{7*7}}$é.png"
RUN_NAME = "<b>blurred $x^$ &lt;"
STAIN = np.array([0.3, -0.75, 0])  # on the table


def shaken_and_dark(capture):
    plant.blur(capture, "00005.png", np.ones((1, 7)))
    plant.rename(capture, "00005.png", MARKUP)
    plant.expose(capture, "00012.png", 0.4)


def foreign(capture):
    plant.substitute(capture, "00026.png")


def stained_masked_and_overexposed(capture):
    names = sorted(os.listdir(capture / "images"))
    plant.stain(capture, names, STAIN, radius=7)
    plant.mask_a_person(capture, names)
    plant.expose(capture, "00004.png", 1.6)


def one_sided(capture):
    plant.remove(capture, [f"{view:05}.png" for view in range(9, VIEWS) if view != 20])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("clean"), views=VIEWS, width=160, height=120, points=3000)


@pytest.fixture(scope="module")
def runs(clean, tmp_path_factory):
    """The last is stock Splatfacto's, which corrects no photograph."""
    folder, configs = tmp_path_factory.mktemp("runs"), []
    faults = {"clean": None, RUN_NAME: shaken_and_dark, "foreign": foreign, "one-sided": one_sided}
    for name, spoil in (faults | {"stained": stained_masked_and_overexposed}).items():
        capture = shutil.copytree(clean, folder / name)
        if spoil:
            spoil(capture)
        configs.append(train(capture, folder / "outputs", STEPS, by_default if name in faults else lambda _: None))
    return configs


def by_default(config):
    default = copy.deepcopy(splatfacto_lpm.config)
    config.method_name, config.pipeline, config.optimizers = default.method_name, default.pipeline, default.optimizers


def report(configs, path):
    ns_lpm("report", "--load-config", *configs, "--output-path", path)
    return path


@pytest.fixture(scope="module")
def all_five(runs, tmp_path_factory):
    return report(runs, tmp_path_factory.mktemp("report") / "report.html")


@pytest.fixture
def visit(page):
    """Opens a report, and holds it to asking for nothing and complaining of nothing."""
    trouble = []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))

    def visit(path):
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield visit
    assert trouble == []


def advice_of(page, run):
    paragraphs = page.locator(f"#verdict [data-run='{run}'] [data-advice]").all()
    return {each.get_attribute("data-advice"): each.inner_text() for each in paragraphs}


def findings_of(page, run):
    captions = page.locator(f"#photographs [data-run='{run}'] figcaption").all_inner_texts()
    return dict(map(str.strip, caption.split("\n")) for caption in captions)


def pixels(contents):
    return np.asarray(Image.open(io.BytesIO(contents)).convert("RGB"), float)


def source(image):
    return pixels(urlopen(image.get_attribute("src")).read())


def test_each_planted_fault_gets_its_advice_and_the_clean_scene_none(all_five, visit):
    page = visit(all_five)
    advice = [advice_of(page, run) for run in range(5)]
    assert [next(iter(each)) for each in advice] == ["longer", "longer", "misfits", "coverage", "exposure"]
    assert list(advice[0]) == list(advice[1]) == ["longer"]
    assert "Remove 00026.png, and train again" in advice[2]["misfits"]
    assert page.locator("#map [data-run='3'] .marks .name").first.inner_text() == "00020.png"
    assert page.locator("section").first.get_attribute("id") == "verdict"


def test_a_dark_photograph_is_dark_and_only_a_shaken_one_is_blurred(all_five, visit):
    page = visit(all_five)
    assert findings_of(page, 0) == {}
    found = findings_of(page, 1)
    assert [name for name, remarks in found.items() if "blurred" in remarks] == [MARKUP]
    assert "stops darker" in found["00012.png"]
    assert "which training evened out" in page.inner_text("#verdict [data-run='1']")
    assert "evened out" not in page.inner_text("#verdict [data-run='4']")
    assert "stops brighter" in findings_of(page, 4)["00004.png"]


def test_advice_needs_its_evidence(runs, visit, tmp_path, monkeypatch):
    """The clean run, with one fact changed at a time."""
    gathered, gather = [], command._evidence

    def folded(run, *others):
        run.pipeline.datamanager.train_dataparser_outputs.metadata["misplaced"] = [str(run.training.paths[2])]
        gathered.append(gather(run, *others))
        return gathered[0]

    monkeypatch.setattr(command, "_evidence", folded)
    page = visit(report(runs[:1], tmp_path / "report.html"))
    assert list(advice := advice_of(page, 0)) == ["folded"] and "00003.png" in advice["folded"]
    assert page.locator(".grade").inner_text().startswith("Poor")
    clean = replace(gathered[0], folded=[])
    long = replace(clean, steps=30_000, planned_steps=30_000)
    assert long.advice == []
    assert replace(long, cap=5 * clean.gaussians).advice == []
    assert replace(long, cap=clean.gaussians).advice == ["budget"]
    assert replace(clean, planned_steps=2 * STEPS).advice == ["unfinished"]
    assert not {"budget", "longer"} & {*replace(clean, held_out_psnr=15, cap=clean.gaussians).advice}
    # Where most cameras are wrong, none is the culprit; and a bad rendering with a sound pose is the scene's fault.
    psnrs, counts = clean.survey.psnrs.clone(), clean.match_counts.clone()
    psnrs[0] = 10
    assert replace(clean, survey=replace(clean.survey, psnrs=psnrs)).misfits == []
    counts[0] = 0
    assert replace(clean, survey=replace(clean.survey, psnrs=psnrs), match_counts=counts).misfits == [0]
    assert replace(clean, survey=replace(clean.survey, psnrs=psnrs / 2), match_counts=counts).misfits == []


def test_nothing_that_was_masked_out_is_in_the_page(all_five, runs, visit):
    def is_green(image):
        return ((image[..., 1] > 180) & (image[..., ::2].max(-1) < 70)).any()

    assert is_green(pixels((runs[4].parents[4] / "stained/images/00000.png").read_bytes()))
    pictures = visit(all_five).locator("[data-run='4'] img").all()
    assert len(pictures) > 16
    assert not any(is_green(source(picture)) for picture in pictures)


def test_a_phone_shows_every_score_without_scrolling_sideways(all_five, visit):
    page = visit(all_five)
    page.set_viewport_size({"width": 390, "height": 700})
    overflowing = "cells => cells.filter(cell => cell.getBoundingClientRect().right > 390).length"
    assert page.locator("td, th, img, code").evaluate_all(overflowing) == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_scores_are_those_of_training_and_names_stay_text(all_five, runs, visit):
    page = visit(all_five)
    summaries = [json.loads(config.with_name("summary.json").read_text()) for config in runs]
    for name, digits in ("psnr", 0.006), ("ssim", 0.0001):
        shown = [float(text) for text in page.locator(f"td.{name}").all_inner_texts()]
        assert shown == pytest.approx([summary[name] for summary in summaries], abs=digits)
    assert page.locator("tbody th").nth(1).inner_text().strip().startswith(f"{RUN_NAME}/splatfacto-lpm/")
    assert RUN_NAME in page.title()
    assert page.locator(".curves img").count() == 3
    shown = {view.locator("h3").inner_text(): view.locator(".slider").count() for view in page.locator(".view").all()}
    assert shown == {"00000.png": 5, "00008.png": 5, "00016.png": 4, "00024.png": 4}


def test_the_slider_goes_from_photograph_to_render_and_the_map_shows_their_difference(all_five, clean, visit):
    view = visit(all_five).locator(".view").first
    figure = view.locator("figure[data-run='3']")  # whose render differs most from the clean photograph
    slider, photograph = figure.locator(".slider"), pixels((clean / "images/00000.png").read_bytes())

    def dragged_to(share):
        box = slider.bounding_box()
        slider.click(position={"x": 1 + share * (box["width"] - 2), "y": 20})
        return np.asarray(Image.open(io.BytesIO(slider.screenshot())).convert("RGB").resize((160, 120)), float)

    def psnr(first, second):
        return peak_signal_noise_ratio(first[4:-4, 4:-4], second[4:-4, 4:-4], data_range=255)

    rendered, left, right = source(slider.locator(".render")), dragged_to(0), dragged_to(1)
    assert psnr(left, photograph) > psnr(left, rendered) + 3
    assert psnr(right, rendered) > psnr(right, photograph) + 3
    assert [each.input_value() for each in view.locator("input").all()] == ["100"] * 5
    stated = float(figure.locator("figcaption").inner_text().split(" dB")[0].split()[-1])
    lost_to_jpeg = stated - peak_signal_noise_ratio(photograph, rendered, data_range=255)  # about 0.3 dB
    assert -0.1 < lost_to_jpeg < 0.6
    errors, brightness = np.abs(rendered - photograph).mean(-1), source(figure.locator(".errors")).mean(-1)
    assert np.corrcoef(errors.clip(max=51).ravel(), brightness.ravel())[0, 1] > 0.9


def test_the_worst_zone_is_the_place_that_no_scene_could_explain_and_is_ringed(all_five, visit):
    overview, photograph, _ = map(source, visit(all_five).locator("#zones [data-run='4'] .zone img").all()[:3])
    for picture in overview, photograph:
        red, green, blue = picture.transpose(2, 0, 1)
        ring = np.argwhere((red < 70) & (green > 190) & (blue > 210))
        stain = np.argwhere((green < 25) & (np.abs(red - blue) > 220))
        radius = np.linalg.norm(ring - ring.mean(0), axis=1).mean()
        assert np.linalg.norm(np.median(stain, axis=0) - ring.mean(0)) < 1.5 * radius


def test_a_run_with_no_features_no_log_and_nothing_held_out(visit, tmp_path):
    capture = write_scene(tmp_path / "tiny", views=3, width=24, height=18, points=100, supersampling=1)
    config = train(
        capture,
        tmp_path / "outputs",
        2,
        lambda config: setattr(config.pipeline.datamanager.dataparser, "eval_mode", "all"),
    )
    config.with_name("metrics.jsonl").unlink()
    text = visit(report([config], tmp_path / "report.html")).inner_text("body")
    assert all(phrase in text for phrase in ("3 training views", "Untested", "None was found"))
    assert "held-out" not in text.lower()


def test_bad_input_gets_one_message_and_loses_nothing(runs, tmp_path):
    output, damaged = tmp_path / "kept.html", shutil.copytree(runs[0].parent, tmp_path / "damaged")
    output.write_text("an earlier report")
    (damaged / "metrics.jsonl").write_text("[\n")
    for configs, path, phrase in [
        ([runs[0], tmp_path / "missing"], output, f"There is no {tmp_path / 'missing'}"),
        ([damaged], output, f"{damaged / 'metrics.jsonl'} is damaged"),
        ([runs[0]], runs[0], "End --output-path in .html"),
        ([runs[0]], output / "inside.html", "Cannot write"),
    ]:
        assert phrase in refusal("report", "--load-config", *configs, "--output-path", path)
    assert output.read_text() == "an earlier report"
