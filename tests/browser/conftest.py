import shutil

import pytest
from browser import scenes
from playwright.sync_api import sync_playwright

from turnspan._offline import cli


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_report(chromium, tmp_path):
    """Records a scene, writes its report and opens it. A request or a console error fails the test."""
    complaints, contexts = [], []

    def open_(scene=scenes.support_desk, *, status=0, expect_errors=False, **options):
        report = tmp_path / "report.html"
        if not report.exists():
            journal = str(scene(tmp_path / "journal"))
            assert cli.main(["report", "--journal", journal, "--limit", "0", "-o", str(report)]) == status
        contexts.append(chromium.new_context(**{"viewport": {"width": 1200, "height": 800}, **options}))
        page = contexts[-1].new_page()
        page.on("pageerror", complaints.append)
        if not expect_errors:
            page.on("console", lambda message: complaints.append(message.text))
            page.on(
                "request", lambda sent: sent.url.startswith(report.as_uri()) or complaints.append(sent.url)
            )
        page.goto(report.as_uri())
        return page

    yield open_
    for context in contexts:
        context.close()
    assert complaints == []
