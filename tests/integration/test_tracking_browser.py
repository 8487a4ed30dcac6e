"""The report in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.runs import ACCURACY, dump_lines, make_run, read_lines, write_lines
from verl_ext.tracking.report import write_report

MARKUP = '</script><script>window.ran = 1</script><!--<script><img src=x onerror="window.ran = 2"> $data \u2028 (1+'


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some runs; at the end, nothing may have been logged, fetched or run."""
    page, output = browser.new_page(offline=True), tmp_path / "out.html"
    complaints, requests = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def show(*run_dirs):
        write_report(list(run_dirs), output)
        page.goto(output.as_uri())
        return page

    yield show
    assert page.evaluate("window.ran") is None
    page.close()
    assert complaints == []
    assert requests == [output.as_uri()]


def test_filter_and_search_with_markup_in_every_text(show, tmp_path):
    run = make_run(tmp_path / "<img src=x onerror=window.ran=3>")
    lines = dump_lines(range(900, 901), 2, 0.0)
    lines[1] |= {"response": MARKUP, "extras": {MARKUP: MARKUP}}
    lines[0] |= {"prompt": MARKUP, "data_source": MARKUP, "ground_truth": {"nested": MARKUP}}
    write_lines(run / "rollouts/3.jsonl", lines)
    write_lines(run / "warnings.jsonl", [{"key": "k", "step": 2, "message": MARKUP}])
    rows = read_lines(run / "metrics.jsonl")
    write_lines(run / "metrics.jsonl", [row | {f"val-core/{MARKUP[:40]}/acc/mean@1": 0.5} for row in rows])
    page = show(run)

    titles = set(page.locator(".grid h3").all_text_contents())
    assert titles >= {"Reward", "Validation accuracy", "Answer length", "Truncation", "Entropy", "KL", "Clip share"}
    assert titles >= {"Gradient norm", "Log-prob gap", "Where the prompts went", "Where the time went"}
    assert page.locator("canvas").count() == len(titles)
    assert page.text_content(".warning") == f"Step 2: {MARKUP}"

    groups = page.locator("#answers .group")
    page.select_option("#answers-step", "5")
    page.click("#answers-more")
    assert groups.locator("> .facts b").all_text_contents() == ["Step 5"] * 6
    page.select_option("#answers-step", "all")
    page.fill("#answers-search", "(1+")
    assert groups.count() == 1
    assert groups.locator(".answer .text").last.text_content() == MARKUP
    assert groups.locator("mark").all_text_contents() == ["(1+"] * 2
    page.select_option("#answers-kept", "true")
    assert groups.count() == 0

    page.fill("#validation-search", "WHAT IS 59 + 63")
    assert page.locator("#validation .answer .text").all_text_contents() == [
        "To find the sum of 59 and 63, we can",
        "59 + 63 = 122",
    ]


def test_a_long_run_overlaid_with_a_short_one(show, tmp_path):
    page = show(make_run(tmp_path / "long", 10_100, dumped_steps=30), make_run(tmp_path / "short"))
    assert "long: Curves show 10,000 evenly spaced steps of 10,100" in page.text_content("#curves-note")
    assert "A sample" in page.text_content("#answers-note")
    page.select_option("#smoothing", "1")
    entropy = page.locator(".grid .card", has_text="Entropy")
    assert entropy.locator(".u-label").all_text_contents() == ["step", "long", "short"]
    page.select_option("#answers-run", "1")
    assert page.text_content("#answers-note").strip() == "60 prompts."


@pytest.mark.parametrize("rows", [[], [{"step": 0, ACCURACY: 0.0}], [{"step": 1, "actor/grad_norm": None}]])
def test_a_run_with_next_to_nothing(show, tmp_path, rows):
    write_lines(tmp_path / "run/metrics.jsonl", rows)
    page = show(tmp_path / "run")
    assert page.locator("canvas").count() == len(rows)
    assert "no answers in rollouts/" in page.text_content("#answers-note")
