"""Takes the report's screenshot and figures for the docs: `PYTHONPATH=tests python -m
browser.illustrate`.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from browser import scenes
from playwright.sync_api import sync_playwright

SCREENSHOT = Path(__file__).parents[2] / "docs/images/report.png"
REPEATS = 5
FRAMES = 100
DRAWN = "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
FILTER = f"""(phrase) => {{
  const input = document.querySelector("input");
  input.value = phrase;
  input.dispatchEvent(new Event("input", {{ bubbles: true }}));
  return ({DRAWN})();
}}"""
SCROLL = """async (frames) => {
  while (frames--) {
    scrollBy(0, 200);
    await new Promise(requestAnimationFrame);
  }
}"""


def write_report(journal):
    report = journal.with_suffix(".html")
    command = [sys.executable, "-m", "turnspan", "report", "--journal", journal, "-o", report]
    subprocess.run(command, check=True, capture_output=True)
    return report


def take_screenshot(browser, folder):
    page = browser.new_page(viewport={"width": 1120, "height": 1250}, device_scale_factor=1.5)
    page.goto(write_report(scenes.support_desk(folder / "desk", pace=1)).as_uri())
    page.locator(".run").nth(1).evaluate("(run) => { run.scrollIntoView(); scrollBy(0, 14); }")
    page.evaluate(DRAWN)
    page.screenshot(path=SCREENSHOT)
    page.goto(write_report(scenes.research(folder / "research")).as_uri())
    page.locator(".sources").screenshot(path=SCREENSHOT.with_name("context-by-source.png"))


def measure(browser, folder):
    """The processor time of the page's thread, which other work on the machine disturbs little."""
    report, figures = write_report(scenes.long_run(folder / "long")), []
    for _ in range(REPEATS):
        page = browser.new_page(viewport={"width": 1200, "height": 800})
        devtools, marks = page.context.new_cdp_session(page), [0]
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.goto(report.as_uri())
        for script, argument in ((DRAWN, None), (SCROLL, FRAMES), (FILTER, "page 777"), (FILTER, "")):
            page.evaluate(script, argument)
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            marks += [metric["value"] * 1000 for metric in metrics if metric["name"] == "TaskDuration"]
        opened, scrolled, *filtered = (after - before for before, after in pairwise(marks))
        figures.append((opened, scrolled / FRAMES, *filtered))
        page.close()
    print(f"1,000 turns, {report.stat().st_size / 1e6:.1f} MB; medians of {REPEATS}")
    labels = ("open", "a frame of scrolling", "filter", "clear the filter")
    for label, samples in zip(labels, zip(*figures, strict=True), strict=True):
        print(f"{label}: {statistics.median(samples):.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        take_screenshot(chromium, Path(scratch))
        measure(chromium, Path(scratch))
