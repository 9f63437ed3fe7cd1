"""Headless Chromium and Firefox, kept off the network, each driven through its own protocol."""

import base64
import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
WIDTH, HEIGHT = 1400, 900
PATIENCE = 120  # seconds

_CHROMIUM_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
_CHROMIUM_FLAGS += f" disable-component-update remote-debugging-pipe window-size={WIDTH},{HEIGHT}"
_FIREFOX_SETTINGS = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "fission.autostart": False,
}
_KEYS = {"Enter": (13, "\ue007"), "Escape": (27, "\ue00c"), "ArrowUp": (38, "\ue013"), "ArrowDown": (40, "\ue015")}


def waited_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


class Chromium:
    """The DevTools protocol, on descriptors 3 and 4."""

    def __init__(self, folder):
        flags = [*_CHROMIUM_FLAGS.split(), f"user-data-dir={folder}", "host-resolver-rules=MAP * ~NOTFOUND"]
        flags += ["no-sandbox"] * (os.geteuid() == 0)
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 <&2 >&2', "sh", CHROMIUM, *(f"--{flag}" for flag in flags)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self._session, self._unread = {}, b""
        target = self._ask("Target.createTarget", url="about:blank")
        self._session = self._ask("Target.attachToTarget", **target, flatten=True)
        self._ask("Page.enable")

    def _ask(self, method, **params):
        self._send(method, params)
        answer = self._receive(lambda message: "id" in message)
        assert "error" not in answer, answer
        return answer["result"]

    def _send(self, method, params):
        self.process.stdin.write(json.dumps({"id": 1, "method": method, "params": params, **self._session}).encode())
        self.process.stdin.write(b"\0")
        self.process.stdin.flush()

    def _receive(self, is_wanted):
        while True:
            while b"\0" not in self._unread:
                self._unread += (more := self.process.stdout.read1())
                assert more, "Chromium has ended"
            text, _, self._unread = self._unread.partition(b"\0")
            if is_wanted(message := json.loads(text)):
                return message

    def _load(self, method, **params):
        self._ask(method, **params)
        self._receive(lambda message: message.get("method") == "Page.loadEventFired")

    def open(self, url):
        self._load("Page.navigate", url=url)

    def reload(self):
        self._load("Page.reload")

    def run(self, expression):
        found = self._ask("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def press(self, *keys):
        for key in keys:
            fields = {"windowsVirtualKeyCode": _KEYS[key][0]} if key in _KEYS else {"text": key}
            for kind in "keyDown", "keyUp":
                self._ask("Input.dispatchKeyEvent", type=kind, key=key, **fields)

    def screenshot(self):
        return base64.b64decode(self._ask("Page.captureScreenshot")["data"])

    def quit(self):
        self._session = {}
        self._send("Browser.close", {})


class Firefox:
    """Marionette, on a port of the loopback interface that Firefox picks."""

    def __init__(self, folder):
        settings = (f"user_pref({json.dumps(key)}, {json.dumps(x)});\n" for key, x in _FIREFOX_SETTINGS.items())
        (folder / "user.js").write_text("".join(settings))
        command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", folder, "about:blank"]
        env = os.environ | {"HOME": str(folder), "MOZ_HEADLESS_WIDTH": str(WIDTH), "MOZ_HEADLESS_HEIGHT": str(HEIGHT)}
        self.process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._port, self._stream = folder / "MarionetteActivePort", None

    def _connect(self):
        port = waited_for(lambda: self._port.exists() and self._port.read_text())
        with socket.create_connection(("127.0.0.1", int(port)), PATIENCE) as connection:
            self._stream = connection.makefile("rwb")
        self._receive()
        self._ask("WebDriver:NewSession")

    def _ask(self, command, **parameters):
        if not self._stream:
            self._connect()
        text = json.dumps([0, 1, command, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(text), text))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error
        return result.get("value")

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))

    def open(self, url):
        self._ask("WebDriver:Navigate", url=url)

    def reload(self):
        self._ask("WebDriver:Refresh")

    def run(self, expression):
        return self._ask("WebDriver:ExecuteScript", script=f"return {expression}", args=[])

    def press(self, *keys):
        values = [_KEYS[key][1] if key in _KEYS else key for key in keys]
        actions = [{"type": kind, "value": value} for value in values for kind in ("keyDown", "keyUp")]
        self._ask("WebDriver:PerformActions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])

    def screenshot(self):
        return base64.b64decode(self._ask("WebDriver:TakeScreenshot", full=False))

    def quit(self):
        self._ask("Marionette:Quit")
        self._stream.close()


EACH_BROWSER = [
    pytest.param(kind, id=kind.__name__, marks=pytest.mark.skipif(not path, reason=f"needs {kind.__name__}"))
    for kind, path in [(Chromium, CHROMIUM), (Firefox, FIREFOX)]
]


@contextlib.contextmanager
def running(kind, folder):
    browser = kind(folder)
    with browser.process:
        try:
            yield browser
            browser.quit()
            browser.process.wait(PATIENCE)
        finally:
            browser.process.kill()
