"""Every control of the viewer, on one page. The viewer runs in this process, so that its frames can be read."""

import json
import shlex
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import viser
from export_runs import ns_lpm, train
from nerfstudio.configs.base_config import ViewerConfig
from nerfstudio.data.scene_box import OrientedBox
from nerfstudio.utils.eval_utils import eval_setup
from nerfstudio.viewer.render_panel import Keyframe
from plyfile import PlyData
from viewer_page import choose, control, share_near, share_of_wood, viewport, visiting, wait_until

from lpm_nerfstudio.demo.scene import write_scene
from lpm_nerfstudio.plugin import compat
from lpm_nerfstudio.plugin.viewer.viewer import LpmViewer

pytestmark = pytest.mark.slow

STEPS = 150
SUBJECT = np.array([0, 0, 0.2])  # what the still life's cameras look at


@pytest.fixture
def tour(page, tmp_path, monkeypatch, capfd):
    scene = write_scene(tmp_path / "scene", views=12, width=96, height=72, points=1500)
    config = train(scene, tmp_path / "it's a `run`", STEPS)
    pipeline = eval_setup(config)[1]
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    settings = ViewerConfig(websocket_host="127.0.0.1", max_num_display_images=2)
    viewer = LpmViewer(settings, config.with_name("viewer.log"), config.parent, pipeline)
    viewer.init_scene(pipeline.datamanager.train_dataset, "completed")
    with visiting(page, viewer.viser_server.get_port()):
        (client,), frames = viewer.viser_server.get_clients().values(), []
        send = client.scene.set_background_image
        client.scene.set_background_image = lambda image, **options: (frames.append(image), send(image, **options))
        yield SimpleNamespace(page=page, viewer=viewer, client=client, frames=frames, config=config, folder=tmp_path)
        page.close()
    wait_until(lambda: not viewer.render_statemachines)
    printed = "".join(capfd.readouterr())
    assert printed.count("Traceback") == printed.count("RuntimeError: a planted fault") == 1, printed


def test_every_control(tour):
    for step in opening, outputs, a_frame_that_fails, zones, crop, export, camera_path, remaining_buttons:
        step(tour, tour.page)


def test_a_path_that_was_redrawn_is_cleared_without_an_error(page, monkeypatch):
    monkeypatch.setattr(viser.infra, "WebsockServer", partial(compat._PrivateServer, False))
    server = viser.ViserServer("127.0.0.1")
    status = server.gui.add_markdown("Resolution: 1")
    path = compat._CameraPath(server, server.gui.add_number("Duration", 0.0))
    path.default_fov = path.default_transition_sec = 1.0

    def show(text):
        status.content = text
        page.get_by_text(text).wait_for()
        page.wait_for_timeout(500)  # The page's scene follows on timers.

    with visiting(page, server.get_port()):
        for count, place in enumerate(np.eye(3)):
            path.add_camera(Keyframe(place, np.array([1.0, 0, 0, 0]), False, 1.0, False, 0.0, 1.0, False, None))
            path.update_spline()
            show(f"Added {count}")
        path.reset()
        show("Cleared")


def retype(field, text):
    """Key by key, as the page sends every value on the way."""
    field.select_text()
    field.press_sequentially(str(text), delay=30)


def let_it_send(page):
    """Viser's page throttles all controls together, and of changes in quick succession sends only the last."""
    page.wait_for_timeout(150)


def inputs(page, label):
    return page.locator(f"xpath=//label[text()='{label}']/ancestor::div[.//input][1]//input[not(@type='hidden')]")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def redrawn(tour, action, condition=lambda frame: True):
    """The first frame after the action that meets the condition."""
    tour.frames.clear()
    action()
    wait_until(lambda: any(map(condition, tour.frames)))
    return next(filter(condition, tour.frames))


def is_grey(frame):
    return np.ptp(frame, axis=-1).max() == 0


def differs(first, second):
    return np.abs(first.mean((0, 1)) - second.mean((0, 1))).max() > 5


def pose(tour):
    return np.stack([tour.client.camera.position, tour.client.camera.look_at]) / 10


def steady_pose(tour):
    """The page reports its camera late, and those reports replace what the server has set."""

    def is_steady():
        earlier = pose(tour)
        tour.page.wait_for_timeout(700)
        return np.allclose(pose(tour), earlier, atol=1e-4)

    wait_until(is_steady)
    return pose(tour)


def command(page):
    press(page, "Generate Command")
    text = page.get_by_role("dialog").locator("pre, p").last.inner_text()
    press(page, "Close")
    page.get_by_role("dialog").wait_for(state="detached")
    return text


def opening(tour, page):
    assert page.get_by_text(f"Step: {STEPS} (saved)").is_visible()
    for absent in "Pause Training", "Resume Training", "Pause LPM", "Train Speed", "Train Util":
        assert page.get_by_text(absent).is_hidden()
    parsed = tour.viewer.pipeline.datamanager.train_dataparser_outputs
    to_run = parsed.dataparser_scale * parsed.dataparser_transform.numpy()
    wait_until(lambda: np.linalg.norm(pose(tour)[1] - to_run @ [*SUBJECT, 1]) < 0.4 * parsed.dataparser_scale)
    wait_until(lambda: share_of_wood(viewport(page, tour.folder / "opening.png")) > 0.03)


def outputs(tour, page):
    redrawn(tour, lambda: retype(control(page, "Max res"), 1024), lambda frame: max(frame.shape) == 1024)
    redrawn(tour, lambda: retype(control(page, "Max res"), 1), lambda frame: max(frame.shape) == 64)
    control(page, "Output type").click()
    names = page.get_by_role("option").all_inner_texts()
    page.keyboard.press("Escape")
    assert names == ["rgb", "depth", "accumulation", "traced_error", "gaussian_density"]
    for name in reversed(names[1:]):
        redrawn(tour, partial(choose, page, "Output type", name), partial(differs, tour.frames[-1]))
    depth = redrawn(tour, lambda: choose(page, "Colormap", "gray"), is_grey).mean()
    redrawn(tour, control(page, "Invert").click, lambda frame: abs(255 - frame.mean() - depth) < 10)
    for label in "Normalize", "Composite depth", "Composite depth":
        redrawn(tour, control(page, label).click)
    redrawn(tour, lambda: retype(control(page, "Min"), 1), lambda frame: frame.max() == 0)
    redrawn(tour, lambda: retype(control(page, "Max"), 0), lambda frame: frame.max() > 0)
    redrawn(tour, lambda: choose(page, "Output type", "rgb"), lambda frame: not is_grey(frame))

    redrawn(tour, inputs(page, "Enable").click)
    assert control(page, "Output render split").input_value() == "depth"
    inputs(page, "Colormap ").click()
    halves = lambda frame: not is_grey(frame[:, :20]) and is_grey(frame[:, -20:])  # noqa: E731
    redrawn(tour, lambda: page.get_by_role("option", name="gray").dispatch_event("click"), halves)
    redrawn(tour, lambda: retype(control(page, "Split percentage"), 0), lambda frame: is_grey(frame[:, 1:]))
    for label in "Invert ", "Normalize ":
        redrawn(tour, inputs(page, label).click)
    for label in "Min ", "Max ":
        redrawn(tour, partial(retype, inputs(page, label), 2))
    redrawn(tour, lambda: choose(page, "Output render split", "gaussian_density"))
    redrawn(tour, inputs(page, "Enable").click)


def a_frame_that_fails(tour, page):
    def fail(*_, **__):
        raise RuntimeError("a planted fault")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tour.viewer.pipeline.model, "get_outputs", fail)
        tour.viewer.rerender()
        page.get_by_text("This view could not be drawn").wait_for()
    redrawn(tour, lambda: retype(control(page, "Max res"), 100), lambda frame: max(frame.shape) == 100)


def zones(tour, page):
    page.get_by_label("Show zones").check()
    page.get_by_text("Traced on request").wait_for()
    panel = tour.viewer._panel
    earlier = panel._tracer.latest
    redrawn(tour, lambda: press(page, "Trace now"))
    wait_until(lambda: panel._tracer.latest is not earlier)
    with panel._lock:  # Tracing ends by choosing All. Once the page shows a later message, it has had that one.
        panel._say("Settled")
    page.get_by_text("Settled").wait_for()
    before, found = steady_pose(tour), panel._tracer.latest.zones
    worst = int((found.errors * found.areas).argmax())
    centre, radius = found.surfaces.centres[worst].numpy(), float(found.surfaces.radii[worst])
    choose(page, "Zone", "Zone 1")
    wait_until(lambda: np.allclose(pose(tour)[1], centre, atol=1e-3))
    assert radius / np.linalg.norm(steady_pose(tour)[0] - centre) > 0.15 * np.tan(tour.client.camera.fov / 2)
    choose(page, "Zone", "All")
    wait_until(lambda: np.allclose(pose(tour), before, atol=1e-3))


def crop(tour, page):
    def shown(name):
        return viewport(page, tour.folder / f"{name}.png")

    markers, model = tour.viewer._panel._markers, tour.viewer.pipeline.model
    inputs(page, "Enable ").click()
    wait_until(lambda: tour.viewer.crop_box)
    assert 0.1 < tour.viewer.control_panel.crop_obb.within(model.means).float().mean() < 0.9
    retype(inputs(page, "Crop scale").first, 0)  # holds nothing
    wait_until(lambda: not markers._nodes)
    colour, usual = control(page, "Background color"), model.background_color
    retype(colour, "#f")  # which the page sends as NaN
    redrawn(tour, partial(colour.fill, "#ff0000"), lambda frame: (frame == (255, 0, 0)).all())
    colour.fill("#000000")
    wait_until(lambda: model.background_color is usual)  # Scores are taken over it.
    page.get_by_label("Show zones").uncheck()
    wait_until(lambda: share_near(shown("empty"), (0, 0, 0)) > 0.97)
    for label, value in ("Crop rotation", 0.3), ("Crop center", -0.02), ("Crop scale", 0.01):
        inputs(page, label).first.fill(str(value))
    wait_until(lambda: share_of_wood(shown("outline")) > 0.005)  # which is yellow, and all that there is to see
    inputs(page, "Crop scale").first.fill("0.4")
    wait_until(lambda: tour.viewer.crop_box.size[0] == 0.4)


def export(tour, page):
    page.get_by_role("tab", name="Export").click()
    retype(control(page, "Output Directory"), "my exports")
    control(page, "Remove floaters").click()
    words = shlex.split(command(page))
    ns_lpm(*words[1:], "--no-score")
    box = tour.viewer.crop_box
    inside = OrientedBox.from_params(box.centre, box.rotation, box.size).within(tour.viewer.pipeline.model.means)
    assert 0 < PlyData.read(tour.folder / "my exports/splat.ply")["vertex"].count == pytest.approx(inside.sum(), abs=3)
    choose(page, "Format", ".html")
    control(page, "Remove floaters").click()
    retype(control(page, "Max MB"), 5)
    assert shlex.split(command(page))[-5:] == ["--background-color", "#000000", "--clean", "--max-megabytes", "5"]


def is_dragged_from(tour, start):
    """It drags anew each time, since a busy page can miss a drag."""
    mouse = tour.page.mouse
    mouse.move(100, 300)
    mouse.down()
    mouse.move(130, 300)
    mouse.up()
    tour.page.wait_for_timeout(400)
    return not np.allclose(pose(tour)[0], start)


def camera_path(tour, page):
    page.get_by_role("tab", name="Render").click()
    assert "Add at least two keyframes" in command(page)
    control(page, "Show spline").click()
    for keyframe in range(3):
        wait_until(partial(is_dragged_from, tour, pose(tour)[0]))
        press(page, "Add Keyframe")
        wait_until(lambda count=keyframe: float(control(page, "Duration (sec)").input_value()) == 2 * count)
    for label, value in ("Default FOV", 40), ("Spline tension", 0.5), ("Transition (sec)", 1), ("FPS", 2):
        control(page, label).fill(str(value))
        let_it_send(page)
    retype(inputs(page, "Resolution").first, 80)
    retype(inputs(page, "Resolution").last, 60)
    choose(page, "Camera type", "Fisheye")
    for label in "Loop", "Show spline", "Show keyframes", "Move keyframes", "Move keyframes":
        control(page, label).click()
        let_it_send(page)
    control(page, "Render name").fill("../outside")
    assert "must be a file's name" in command(page)
    control(page, "Render name").fill("my film")
    file = tour.config.parent / "camera_paths/my film.json"
    flags = ["--load-config", str(tour.config), "--camera-path-filename", str(file)]
    assert shlex.split(command(page))[:6] == ["ns-render", "camera-path", *flags]
    saved = json.loads(file.read_text())
    assert (saved["render_width"], len(saved["camera_path"]), saved["crop"]["crop_scale"][0]) == (
        80,
        6,
        pytest.approx(0.4),
    )

    press(page, "Preview Render")
    redrawn(tour, lambda: press(page, "Play"))
    press(page, "Pause")
    redrawn(tour, lambda: control(page, "Preview frame").fill("3"))
    press(page, "Exit Render Preview")

    # Everything is set otherwise, and loading the path must bring it all back.
    press(page, "Clear Keyframes")
    press(page, "Yes")
    press(page, "24")
    for label, value in ("Default FOV", 70), ("Spline tension", 0), ("Transition (sec)", 2), ("Resolution", 500):
        control(page, label).fill(str(value))
        let_it_send(page)
    control(page, "Loop").click()
    choose(page, "Camera type", "Perspective")
    tour.viewer.control_panel.crop_viewport = False
    tour.viewer.control_panel.crop_box = (0, 0, 0), (0, 0, 0), (1, 1, 1)
    press(page, "Load Path")
    page.get_by_role("button", name="Load", exact=True).dispatch_event("click")  # The list of paths opens over it.
    wait_until(lambda: tour.viewer.crop_box and float(control(page, "Duration (sec)").input_value()) == 3)
    shutil.move(file, tour.folder)
    command(page)
    rounded = lambda path: json.loads(path.read_text(), parse_float=lambda text: pytest.approx(float(text), abs=1e-5))  # noqa: E731
    assert json.loads(file.read_text()) == rounded(tour.folder / file.name)
    press(page, "Reset Up Direction")


def remaining_buttons(tour, page):
    page.get_by_role("tab", name="Control").click()
    press(page, "Reset Up Direction")
    for label, is_visible in ("Hide Train Cams", False), ("Show Train Cams", True):
        press(page, label)
        wait_until(lambda wanted=is_visible: tour.viewer.camera_handles[0].visible == wanted)
    redrawn(tour, inputs(page, "Enable ").click, lambda frame: share_of_wood(frame.astype(float)) > 0.03)
