"""The page, in headless Chromium."""

import pytest

from fleetcheck.checks.lib.text import printable_lines
from fleetcheck.checks.observations import Finding
from fleetcheck.coordinator.audit.run import failed
from fleetcheck.coordinator.outputs.html import render
from tests.support.fleets import HOSTILE, LargeFleet, blank, hostile_report, judged, numbered, speed
from tests.support.needs import lacking, program

# No name resolves, so the browser reaches nothing.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]

pytestmark = [pytest.mark.xdist_group("chromium"), pytest.mark.slow]


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        lacking("playwright is not installed")
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report's page, which must raise no error and fetch nothing."""
    pages, trouble, file = [], [], tmp_path / "report.html"

    def open_page(report, **options):
        file.write_text(render(report), encoding="utf-8")
        pages.append(page := browser.new_page(offline=True, **options))
        page.set_default_timeout(120_000)
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda sent: sent.url == file.as_uri() or trouble.append(sent.url))
        page.goto(file.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert trouble == []


def shown(page):
    return page.eval_on_selector_all(
        "tbody tr:not([hidden]) th", "all => all.map(e => e.textContent)"
    )


def test_a_thousand_nodes_can_be_searched_filtered_and_opened(opened):
    page = opened(LargeFleet(1000).report())
    assert page.inner_text("#verdict") == "PASS"
    assert "990 of 1,000 nodes pass" in page.inner_text("header")
    causes = page.locator("#findings h3 code").all_inner_texts()
    assert causes == ["checkpoint.truncated", "fleet.drift", "fleet.outlier"]
    assert (len(shown(page)), shown(page)[0]) == (1000, "gpu-0071")
    assert page.evaluate("document.documentElement.scrollHeight") < 3000
    page.uncheck("#controls [value=pass]")
    assert len(shown(page)) == 30
    page.fill("#search", "GPU-05")
    assert shown(page) == ["gpu-0571", "gpu-0517", "gpu-0542"]
    page.click("tr[data-node='542'] td.warn:nth-of-type(2)")
    assert "below the median of 8,000 comparable GPUs" in page.inner_text("#details")
    assert page.locator("#details section").count() == 1
    page.click("tr[data-node='542'] button")
    assert page.locator("#details section").count() == 25
    page.keyboard.press("Escape")
    assert page.is_hidden("#details")
    assert page.locator("figure").count() == 10
    marks = page.locator("figure:first-child .outlier title").all_text_contents()
    assert [mark.partition(":")[0] for mark in marks] == [f"gpu-0{n}42 GPU 3" for n in range(10)]


def test_hostile_text_stays_text(opened):
    page = opened(hostile_report())
    page.click("tbody button")
    assert page.text_content("#details h2").startswith(printable_lines(HOSTILE))
    for part in ("h1", "#findings", "#grid", "#plots"):
        assert "<img src=x" in page.text_content(part)
    assert page.evaluate(
        "[window.owned ?? 0, document.images.length, document.scripts.length]"
    ) == [0, 0, 2]


def test_it_reads_without_scripts_and_fits_a_phone(opened):
    report = judged(numbered([speed(value)] for value in (100, 100, 50)))
    page = opened(report, java_script_enabled=False, viewport={"width": 380, "height": 700})
    assert page.locator("tbody tr").count() == 3
    assert (
        page.locator(".outlier").bounding_box()["y"]
        > page.locator(".point").first.bounding_box()["y"]
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_run_that_checked_nothing_says_why(opened):
    cause = Finding("run.unreachable", severity="error", message="no cluster")
    page = opened(failed(blank(), cause))
    assert (page.inner_text("#verdict"), page.inner_text(".cause li")) == ("ERROR", "no cluster")


@pytest.mark.parametrize(
    "values", [(0, 0, 1), (-1.7e308, 1.7e308, 0), (5e-324, 0, 0), (-3, -2, -90)]
)
def test_extreme_values_are_plotted(values):
    assert render(judged(numbered([speed(value)] for value in values))).count("<circle") == 3
