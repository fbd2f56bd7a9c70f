"""A run under calls that fail as they do on Windows. `scripts/try_commands.py` is for the real thing."""

import errno
import fcntl
import os
import signal
import sys
from pathlib import Path

import run_faults as faults
from run_commands import assert_same_training, checkpoints, folder_of, new_run, resume, run

BEING_READ = "step-000000030.ckpt"


def as_on_windows():
    """Another program reads one checkpoint throughout, and a virus scanner holds the first at its first move."""
    fsync, unlink, replace, scanned = os.fsync, Path.unlink, os.replace, []

    def fsync_if_writable(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        fsync(descriptor)

    def unlink_if_closed(path, missing_ok=False):
        if path.name == BEING_READ:
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        unlink(path, missing_ok)

    def replace_once_scanned(source, target):
        if Path(target).suffix == ".ckpt" and not scanned:
            scanned.append(target)
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        replace(source, target)

    os.fsync, Path.unlink, os.replace = fsync_if_writable, unlink_if_closed, replace_once_scanned
    del signal.SIGHUP
    sys.stdout.reconfigure(encoding="cp1252", errors="strict")  # as when the output goes to a file


def killed_on_windows():
    faults.at_step(45, faults.receive, signal.SIGKILL)()
    as_on_windows()


def test_a_killed_run_resumes_to_the_same_end(capture, unbroken, tmp_path):
    killed = run(*new_run(capture, tmp_path / "撮影", "--steps-per-save", 30), before=killed_on_windows)
    assert killed.status == -signal.SIGKILL, killed.output
    resume(folder := folder_of(tmp_path / "撮影"), before=as_on_windows).succeeded()
    assert_same_training(folder, unbroken)
    assert [path.name for path in checkpoints(folder)[:-1]] == [BEING_READ]


def test_a_run_opens_with_the_output_going_to_a_file(unbroken, tmp_path):
    words = "--load-config", unbroken / "config.yml", "--output-path", tmp_path / "scores.json"
    run("ns-eval", *words, before=as_on_windows).succeeded()
