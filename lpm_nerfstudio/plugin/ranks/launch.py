"""Starts a machine's ranks. Nerfstudio's launcher refuses a CPU, and reports success for a job that was interrupted."""

import atexit
import copyreg
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import connection, reduction
from multiprocessing.process import BaseProcess
from pathlib import Path
from urllib.parse import urlsplit

import torch.distributed as dist

from lpm_nerfstudio.errors import UserError, exit_on_user_error
from lpm_nerfstudio.plugin.ranks.group import PATIENCE
from lpm_nerfstudio.plugin.run_config import LpmDatamanagerConfig, LpmMachineConfig, LpmTrainerConfig

START_METHOD = "spawn"
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
_LOOPBACK_INTERFACES = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}
_SECONDS_TO_LEAVE = 60


def _with_what_is_unstored(config: object) -> tuple:
    """A rank needs what `config.yml` leaves out, such as the run that is continued."""
    state = dict(vars(config))
    if state.get("origin") is not None:
        state["origin"] = replace(state["origin"])  # without its checkpoint, which the first rank sends
    return copyreg.__newobj__, (type(config),), state  # type: ignore[attr-defined]


for _class in LpmTrainerConfig, LpmDatamanagerConfig:
    reduction.register(_class, _with_what_is_unstored)


def _meeting_place(machine: LpmMachineConfig) -> str:
    """One machine's ranks meet in a file, since torch's store would listen on every interface."""
    if machine.num_machines == 1 or urlsplit(machine.dist_url).hostname in _LOOPBACK_HOSTS:
        for library in "GLOO", "NCCL":
            os.environ[f"{library}_SOCKET_IFNAME"] = _LOOPBACK_INTERFACES.get(sys.platform, "lo")
    if machine.num_machines > 1:
        return machine.dist_url
    folder = tempfile.mkdtemp(prefix="lpm-ranks-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return "file:///" + Path(folder, "store").as_posix().lstrip("/")


class LocalRanks:
    """This process becomes the machine's first rank, so it keeps the terminal, the signals and the exit status."""

    def __init__(self) -> None:
        self._others: list[BaseProcess] = []

    def start(self, config: LpmTrainerConfig) -> None:
        machine, context = config.machine, multiprocessing.get_context(START_METHOD)
        url = _meeting_place(machine)
        if machine.num_machines > 1:
            print(f"Waiting for all {machine.num_machines} machines to meet at {url}", flush=True)
        with self.ended_on_failure():
            with _on_ctrl_c(signal.SIG_IGN):  # which they inherit: this process ends them
                for local_rank in range(1, machine.num_devices):
                    other = context.Process(target=_follow, args=(config, local_rank, url))  # type: ignore[attr-defined]
                    other.start()
                    self._others.append(other)
            have_met = threading.Event()
            _exit_with(self._others, "Error: A rank ended before all had met.", unless=have_met.is_set)
            try:
                with _on_ctrl_c(signal.SIG_DFL):  # Python's handler cannot run while torch waits.
                    _meet(machine, 0, url)
            finally:
                have_met.set()

    @contextmanager
    def ended_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.end(seconds=0)
            raise

    def end(self, seconds: float = _SECONDS_TO_LEAVE) -> None:
        for other in self._others:
            other.join(seconds)
            other.kill()
            other.join()


@contextmanager
def _on_ctrl_c(handler: signal.Handlers) -> Iterator[None]:
    usual = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _exit_with(processes: list[BaseProcess], message: str, unless: Callable[[], bool] = bool) -> None:
    """Ends this process, whatever it is waiting for, as soon as one of those has ended."""

    def watch() -> None:
        connection.wait([process.sentinel for process in processes])
        if not unless():
            try:
                print(message, file=sys.stderr, flush=True)
            finally:
                os._exit(1)

    if processes:
        threading.Thread(target=watch, daemon=True).start()


@exit_on_user_error()
def _follow(config: LpmTrainerConfig, local_rank: int, url: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows does not pass this on.
    parent = multiprocessing.parent_process()
    _exit_with([parent] if parent else [], "Error: The process that started this rank has ended.")
    _meet(config.machine, local_rank, url)
    trainer = config.setup(local_rank=local_rank, world_size=config.machine.ranks)
    trainer.setup()
    trainer.train()


def _meet(machine: LpmMachineConfig, local_rank: int, url: str) -> None:
    rank, place = machine.machine_rank * machine.num_devices + local_rank, urlsplit(url)
    backend = "cpu:gloo,cuda:nccl" if machine.device_type == "cuda" and dist.is_nccl_available() else "gloo"
    store = None
    try:
        if place.hostname in _LOOPBACK_HOSTS:  # Left to itself, the store listens on every interface.
            listener = socket.create_server(("127.0.0.1", place.port)).detach() if rank == 0 else None
            address = "127.0.0.1", place.port or 0, machine.ranks, rank == 0
            store = dist.TCPStore(*address, timeout=PATIENCE, master_listen_fd=listener)
        dist.init_process_group(backend, url if store is None else None, PATIENCE, machine.ranks, rank, store)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"The ranks cannot meet at {url} ({str(error).splitlines()[0][:300]}). Give every machine the same "
            "--machine.dist-url, with a free port of the machine whose --machine.machine-rank is 0."
        ) from None
