"""Starts a command that serves the viewer, and reads what a browser shows of it."""

import io
import re
import socket
import subprocess
import time
from contextlib import contextmanager

import numpy as np
from PIL import Image

from try_commands import serves_a_page

PATIENCE = 180  # seconds: enough to compile the kernels on a busy machine
FEW_FRAMES = """
    window.requestAnimationFrame = callback => setTimeout(() => callback(performance.now()), 150);
    window.cancelAnimationFrame = clearTimeout;
"""  # The page draws without pause, and in software.


@contextmanager
def viewer(page, command, log):
    """Opens the viewer as soon as it listens, without the cameras, whose thumbnails would pass for a rendering."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    command = [*map(str, command), "--viewer.websocket-port", str(port), "--viewer.max-num-display-images", "0"]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as run,
    ):

        def listening():
            assert run.poll() is None, log.read_text()
            return serves_a_page(port)  # Viser 1.0 logs a traceback for a connection that asks for nothing.

        try:
            wait_until(listening)
            with visiting(page, port):
                yield
            assert run.poll() is None, log.read_text()
        finally:
            run.kill()
    assert "Traceback" not in log.read_text()


@contextmanager
def visiting(page, port):
    errors = []
    page.on("console", lambda message: is_our_error(message) and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.add_init_script(FEW_FRAMES)
    page.goto(f"http://127.0.0.1:{port}")
    page.get_by_text(re.compile(r"Resolution: [1-9]")).wait_for()
    assert page.locator(".tabler-icon-share").count() == 1
    assert page.locator(".tabler-icon-share").is_hidden()
    yield
    assert errors == [], errors


def is_our_error(message):
    """three.js faults some lines, which we never draw."""
    is_about_lines = "radius is NaN" in message.text and "InstancedBufferGeometry" in message.text
    return message.type == "error" and not is_about_lines


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"{condition.__name__} never came true"
        time.sleep(0.05)


def viewport(page, keep_as):
    """The 3D view, left of the panel and below the title."""
    pixels = Image.open(io.BytesIO(page.screenshot(path=keep_as))).convert("RGB")
    return np.asarray(pixels)[80:, :400].astype(float)


def control(page, label):
    """The input in the panel's row that has this label."""
    return page.locator(
        f"xpath=//label[normalize-space()='{label}']/ancestor::div[.//input][1]//input[not(@type='hidden')]"
    ).first


def choose(page, label, option):
    control(page, label).click()
    page.get_by_role("option", name=option, exact=True).dispatch_event("click")  # A list can outgrow the page.


def number_after(page, words):
    found = re.search(rf"{words} ([\d,]+)", page.locator("body").inner_text())
    return int(found[1].replace(",", "")) if found else 0


def share_near(pixels, colour):
    return (np.abs(pixels - colour).max(-1) < 30).mean()


def share_of_wood(pixels):
    """The still life's table is the only brown: the viewer itself is grey and blue."""
    red, green, blue = pixels.transpose(2, 0, 1)
    return ((red > green + 15) & (green > blue + 15)).mean()
