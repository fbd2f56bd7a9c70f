import io
import os
import sys

from lpm_nerfstudio.plugin.runs.console import logged_to


def test_a_name_that_the_terminal_cannot_encode_is_still_printed(tmp_path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "utf8")
    monkeypatch.setattr(sys, "stdout", terminal)
    with logged_to(tmp_path / "log"):
        print(os.fsdecode(b"caf\xe9.jpg"))
    assert terminal.buffer.getvalue() == (tmp_path / "log").read_bytes() == b"caf\\udce9.jpg\n"
