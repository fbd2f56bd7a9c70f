import os
import shutil
import signal
import socket
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from importlib.metadata import version

import msgspec
import psutil
import pytest
import run_faults as faults
from run_commands import Command, folder_of, new_run, run
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from lpm_nerfstudio.cache import cache_folder

pytestmark = pytest.mark.slow

VISER = version("viser")
CAMERA = {
    "type": "ViewerCameraMessage",
    **{"wxyz": (0.0, 1.0, 0.0, 0.0), "position": (0.0, 0.0, 10.0), "fov": 1.0},
    **{"look_at": (0.0, 0.0, 0.0), "up_direction": (0.0, 1.0, 0.0)},
    **({"aspect": 1.0} if VISER < "1" else {"near": 0.01, "far": 100.0, "image_height": 64, "image_width": 64}),
}


def listening_at(command):
    def addresses():
        sockets = psutil.Process(command.process.pid).net_connections("tcp")
        return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]

    (address,) = command.wait_for(addresses)
    return address


@contextmanager
def visit(command, *requests):
    """Gives a function that waits for the next message of a kind."""
    address = f"ws://127.0.0.1:{listening_at(command).port}"
    with connect(address, subprotocols=[f"viser-v{VISER}"], max_size=None, open_timeout=300) as browser:
        backlog = []

        def wait_for(kind, **values):
            wanted = {"type": kind, **values}
            while not (found := [each for each in backlog if all(each.get(k) == v for k, v in wanted.items())]):
                batch = msgspec.msgpack.decode(browser.recv(timeout=300))
                backlog.extend(batch if VISER < "1" else batch["messages"])
            return found[-1]

        wait_for.all = lambda kind: [each for each in backlog if each["type"] == kind]
        wait_for.send = lambda message: browser.send(msgspec.msgpack.encode(message))
        wait_for("CameraFrustumMessage")
        for message in *requests, CAMERA:
            wait_for.send(message)
        yield wait_for


def assert_private_and_drawing(command):
    assert listening_at(command).ip == "127.0.0.1"
    with visit(command) as wait_for:
        assert wait_for("BackgroundImageMessage", media_type="image/jpeg")
        theme = wait_for("ThemeConfigurationMessage")
    assert theme["titlebar_content"] is None
    status, page = fetch(command, "/?websocket=x")
    assert status == 200 and 'id="root"' in page and "googletagmanager" not in page
    assert fetch(command, "/../../__init__.py")[0] == 404


def fetch(command, path):
    with closing(HTTPConnection(*listening_at(command), timeout=300)) as server:
        server.request("GET", path)
        response = server.getresponse()
        return response.status, response.read().decode()


def start_the_viewer_slowly():
    from lpm_nerfstudio.plugin.viewer.viewer import LpmViewer

    add_tab = LpmViewer.add_export_tab

    def slowly(*args):
        print("The viewer is starting", flush=True)
        time.sleep(1)
        add_tab(*args)

    LpmViewer.add_export_tab = slowly


@pytest.mark.parametrize("is_training", [False, True])
def test_a_browser_that_comes_while_the_viewer_starts_gets_no_logo_from_the_web(capture, copied, tmp_path, is_training):
    training = new_run(capture, tmp_path / "new", "--vis", "viewer", "--start-paused", True)
    arguments = training if is_training else ["ns-viewer", "--load-config", copied / "config.yml"]
    with Command(*arguments, before=start_the_viewer_slowly) as command:
        command.wait_for(lambda: "The viewer is starting" in command.output)
        with visit(command) as wait_for:
            wait_for("BackgroundImageMessage", media_type="image/jpeg")
            assert [theme["titlebar_content"] for theme in wait_for.all("ThemeConfigurationMessage")] == [None]


def test_the_training_viewer_is_private_and_draws_while_training(capture, tmp_path):
    with Command(*new_run(capture, tmp_path, "--vis", "viewer", "--max-num-iterations", 10**6)) as command:
        assert_private_and_drawing(command)
        with visit(command) as wait_for:
            wait_for("BackgroundImageMessage", media_type="image/jpeg")
            os.kill(command.process.pid, signal.SIGINT)
            assert "Traceback" not in command.finish().output


ENDING_IN_A_SLOW_FRAME = """
import threading, time, torch
from nerfstudio.scripts.train import entrypoint
from lpm_nerfstudio.plugin.viewer.viewer import LpmViewer

def draw_slowly(*arguments):
    is_drawing.set()
    has_ended.wait()
    deadline = time.monotonic() + 1.5
    while time.monotonic() < deadline:
        torch.rand(100, 100).sum()
    return draw(*arguments)

draw, LpmViewer.extra_outputs = LpmViewer.extra_outputs, draw_slowly
is_drawing, has_ended = threading.Event(), threading.Event()
entrypoint()
is_drawing.wait()
has_ended.set()
"""


def end_in_a_slow_frame():
    """In a new interpreter, since a forked one is never finalised."""
    os.execv(sys.executable, [sys.executable, "-c", ENDING_IN_A_SLOW_FRAME, *sys.argv[1:]])


def test_a_run_that_ends_while_a_browser_is_busy_succeeds(capture, tmp_path):
    arguments = new_run(capture, tmp_path, "--vis", "viewer", "--max-num-iterations", 10)
    compiled = {"LPM_CACHE_DIR": cache_folder("")}
    with Command(*arguments, before=end_in_a_slow_frame, environment=compiled) as command, visit(command) as wait_for:
        command.wait_for(lambda: "Held-out PSNR" in command.output)
        with suppress(ConnectionClosed):
            while command.process.is_alive():
                wait_for.send(CAMERA)
                time.sleep(0.005)
        command.finish().succeeded()


@pytest.mark.parametrize("may_share", [False, True])
def test_a_share_link_is_made_only_if_it_was_asked_for(capture, tmp_path, may_share):
    """The tunnel is replaced by a line of output."""
    flags = ["--vis", "viewer", "--start-paused", True, "--viewer.make-share-url", may_share]
    with Command(*new_run(capture, tmp_path, *flags), before=faults.announce_tunnels) as command:
        with visit(command, {"type": "ShareUrlRequest"}) as wait_for:
            wait_for("BackgroundImageMessage", media_type="image/jpeg")
        if may_share:  # one at the start, and one for the request
            command.wait_for(lambda: command.output.count("A tunnel opens") == 2)
        else:
            assert "A tunnel opens" not in command.output


def test_ns_viewer_is_private_needs_no_capture_and_ends_quietly(capture, copied):
    config = copied / "config.yml"
    config.write_text(config.read_text().replace(capture.name, "gone"))
    with Command("ns-viewer", "--load-config", config) as command:
        assert_private_and_drawing(command)
        os.kill(command.process.pid, signal.SIGINT)
        assert command.finish().status == -signal.SIGINT
        assert "Traceback" not in command.output


def test_a_busy_port_ends_no_run_and_the_viewer_keeps_none_alive(capture, tmp_path):
    data = shutil.copytree(capture, tmp_path / "data")
    before = sorted(data.rglob("*"))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = run(*new_run(data, tmp_path, "--vis", "viewer", "--viewer.websocket-port", port)).succeeded()
    assert "http://127.0.0.1:" in result.output and f":{port}" not in result.output
    assert "Held-out PSNR" in (folder_of(tmp_path) / "train.log").read_text()
    assert sorted(data.rglob("*")) == before
