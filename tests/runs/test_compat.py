"""What plugin/compat.py assumes of the installed libraries, and that it says so when an assumption fails."""

import gc
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from nerfstudio.configs import external_methods
from nerfstudio.engine.trainer import TrainerConfig
from nerfstudio.scripts.viewer import run_viewer
from nerfstudio.utils import eval_utils
from viser._messages import GuiUpdateMessage
from websockets.sync.client import connect

from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin import compat
from lpm_nerfstudio.shell import command_line


class Reached(Exception):
    """Ends a nerfstudio command at the call under test."""


def test_eval_setup_asks_a_config_for_its_checkpoints_and_tells_its_path(tmp_path, monkeypatch):
    def get_checkpoint_dir(_):
        raise Reached(compat.config_being_opened())

    (tmp_path / "config.yml").write_text(yaml.dump(TrainerConfig(method_name="splatfacto", optimizers={})))
    monkeypatch.setattr(TrainerConfig, "get_checkpoint_dir", get_checkpoint_dir)
    with pytest.raises(Reached) as reached:
        eval_utils.eval_setup(tmp_path / "config.yml")
    assert reached.value.args == (tmp_path / "config.yml",)
    assert compat.config_being_opened() is None


def test_a_changed_eval_setup_is_reported(monkeypatch):
    monkeypatch.setattr(eval_utils, "eval_setup", lambda path: None)
    with pytest.raises(UserError, match="eval_setup"):
        compat.config_being_opened()


def start_ns_viewer(monkeypatch):
    """The host that it gives our viewer."""

    def viewer(config, **_):
        raise Reached(config.websocket_host)

    def eval_setup(*_, **__):
        compat.adapt_ns_viewer(lambda: viewer, "127.0.0.1")
        datamanager = type("Datamanager", (), {"get_datapath": Path})
        return TrainerConfig(method_name="any"), type("Pipeline", (), {"datamanager": datamanager}), None, 0

    monkeypatch.setattr(run_viewer, "eval_setup", eval_setup)
    with pytest.raises(Reached) as reached:
        run_viewer.entrypoint()
    return reached.value.args[0]


@pytest.mark.parametrize(("flags", "host"), [([], "127.0.0.1"), (["--viewer.websocket-host", "0.0.0.0"], "0.0.0.0")])
def test_ns_viewer_takes_our_viewer_and_is_private_unless_told(monkeypatch, flags, host):
    monkeypatch.setattr(sys, "argv", ["ns-viewer", "--load-config", "config.yml", *flags])
    monkeypatch.setattr(run_viewer, "ViewerState", None)
    assert start_ns_viewer(monkeypatch) == host


def test_a_changed_ns_viewer_is_reported(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ns-viewer", "--load-config", "config.yml"])
    monkeypatch.delattr(run_viewer, "ViewerState")
    with pytest.raises(UserError, match="ViewerState"):
        start_ns_viewer(monkeypatch)


def test_numpy_scalars_are_skipped_and_no_code_is_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"rate": np.float64(0.5), "means": torch.arange(3.0)}, tmp_path / "splatfacto.ckpt")
    assert compat.load_tensors(tmp_path / "splatfacto.ckpt", "cpu")["means"].tolist() == [0, 1, 2]
    torch.save({"rate": np.float64(0.5), "other": Payload()}, tmp_path / "other.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        compat.load_tensors(tmp_path / "other.ckpt", "cpu")
    assert not (tmp_path / "ran").exists()


def test_a_printed_command_reaches_its_program_unchanged():
    words = ["a b", "it's", "R&D (new)", "é;[x]"]
    command = command_line([sys.executable, "-S", "-c", "import sys; print(ascii(sys.argv[1:]))", *words])
    assert subprocess.check_output(command, shell=True, text=True).strip() == ascii(words)


def test_windows_gets_double_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert command_line(["ns-train", r"C:\runs\a", r"C:\R&D", "it's"]) == r'''ns-train C:\runs\a "C:\R&D" "it's"'''


@pytest.mark.parametrize(
    "name",
    [
        "nerfstudio.viewer.viewer.populate_export_tab",
        "nerfstudio.viewer.viewer.Viewer._trigger_rerender",
        "nerfstudio.viewer.render_state_machine.RenderStateMachine._render_img",
        "nerfstudio.viewer.control_panel.ControlPanel.update_output_options",
        "viser._messages.ShareUrlRequest",
    ],
)
def test_a_renamed_part_of_the_viewer_is_reported_before_it_listens(monkeypatch, name):
    """What the viewer's workarounds do is tested in test_viewer_safety.py and test_viewer_controls.py."""
    monkeypatch.delattr(name)
    with pytest.raises(UserError, match=name.rpartition(".")[2]):
        compat.HookedViewer(None, None, None, None)


def test_ns_train_lets_the_config_choose_its_device(monkeypatch):
    """Nerfstudio's main branch checks the device first."""
    from nerfstudio.scripts import train

    def save_config(config):
        raise Reached(config.machine.device_type)

    monkeypatch.setattr("lpm_nerfstudio.plugin.run_config.LpmTrainerConfig.save_config", save_config)
    monkeypatch.setattr(sys, "argv", ["ns-train", "splatfacto-lpm"])
    with pytest.raises(Reached, match="auto"):
        train.entrypoint()


def test_external_methods_are_listed_without_reading_sources_and_still_offer_their_installation(monkeypatch):
    compat.quicken_list_of_methods()
    with monkeypatch.context() as patches:
        patches.setattr("inspect.getsourcefile", None)
        listed = next(iter(external_methods.get_external_methods()[0].values()))
    monkeypatch.setattr(external_methods.Confirm, "ask", lambda *_, **__: False)
    with pytest.raises(SystemExit):
        type(listed)(listed.method_name, listed.method)


def test_nothing_is_left_for_the_garbage_collector_at_exit(monkeypatch):
    at_exit = []
    monkeypatch.setattr("atexit.register", at_exit.append)
    compat.quicken_exit()
    try:
        at_exit.pop()()
        assert len(gc.get_objects()) < 1000 < gc.get_freeze_count()
    finally:
        gc.unfreeze()


def test_an_action_that_the_render_thread_takes_at_once_raises_nothing():
    class Hasty(compat._RenderThread):
        next_action = property(lambda _: None, lambda _, action: action and taken.append(action))

    taken, step = [], compat.RenderAction("step", None)
    thread = Hasty(None, 1.0, None)
    thread.state = "high"
    with pytest.raises(AttributeError):
        compat.RenderStateMachine.action(thread, step)
    taken.clear()
    thread.action(step)
    assert step in taken


@pytest.fixture
def server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    server = compat._PrivateServer(False, http_server_root=tmp_path, host="127.0.0.1", port=port, verbose=False)
    server.start()
    yield server
    server.stop()


def test_no_message_to_the_browsers_is_put_off(server):
    message = GuiUpdateMessage("control", {"visible": False})
    with server.atomic():
        server.queue_message(message)
        assert message in server._broadcast_buffer.message_from_id.values()


def test_a_callback_that_fails_holds_up_no_other(server):
    with pytest.raises(KeyError), server.atomic():
        raise KeyError
    other = threading.Thread(target=server.atomic()(lambda: None), daemon=True)
    other.start()
    other.join(10)
    assert not other.is_alive()


@pytest.mark.skipif(version("viser") >= "1", reason="It sends through another part of websockets.")
def test_a_browser_that_falls_behind_keeps_its_connection(server):
    clients, more_than_a_socket_holds = queue.Queue(), {"content": bytes(2**23)}
    server.on_client_connect(clients.put)
    with connect(f"ws://127.0.0.1:{server._port}", compression=None, max_size=None) as browser:
        for sender in server, clients.get(timeout=10):
            for control in "abcd":
                sender.queue_message(GuiUpdateMessage(control, more_than_a_socket_holds))
        assert all(len(browser.recv(timeout=10)) > 2**23 for _ in range(8))
