"""One tab of Chromium or Firefox, behind the few calls that tests of both need.

Playwright drives only its own build of Firefox, so the system's is driven through Mozilla's Marionette.
"""

import contextlib
import json
import shutil
import socket
import time

from marionette_driver.marionette import Marionette

PATIENCE_SECONDS = 15


class Tab:
    def wait_until(self, expression):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.evaluate(expression):
            assert time.monotonic() < deadline, f"{expression} is false at {self.evaluate('location.hash')}"
            time.sleep(0.05)


class ChromiumTab(Tab):
    def __init__(self, page):
        self.open, self.reload, self.back = page.goto, page.reload, page.go_back
        self.click, self.press, self.evaluate = page.click, page.keyboard.press, page.evaluate


class FirefoxTab(Tab):
    def __init__(self, firefox):
        self.open, self.reload, self.back = firefox.navigate, firefox.refresh, firefox.go_back
        self._firefox = firefox

    def click(self, selector):
        # Marionette does not scroll to what lies under the report's fixed bar.
        self.evaluate(f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'center'}})")
        self._firefox.find_element("css selector", selector).click()

    def press(self, key):
        self._firefox.actions.sequence("key", "keyboard").send_keys(key).perform()

    def evaluate(self, expression):
        return self._firefox.execute_script(f"return {expression}")


@contextlib.contextmanager
def start_firefox(folder):
    path = shutil.which("firefox-esr") or shutil.which("firefox")
    assert path, "these tests need Firefox on PATH"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    firefox = Marionette(
        bin=path,
        port=port,
        headless=True,
        workspace=str(folder),
        gecko_log=str(folder / "gecko.log"),
        prefs={"network.dns.disabled": True},  # the report is a file, and needs no other host
    )
    try:
        firefox.start_session()
        firefox.set_window_rect(width=1200, height=850)
        yield firefox
    finally:
        firefox.quit(in_app=False)
        firefox.instance.profile.cleanup()
        firefox.cleanup()
