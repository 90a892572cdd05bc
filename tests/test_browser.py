"""The report, the attention page and the playground, in Chromium."""

import re
import shutil
from pathlib import Path

import pytest
from conftest import reviews
from playwright.sync_api import expect, sync_playwright
from serving import MARKUP, metric, serving, wait_for

import headway

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
HOSTILE = f"good 👩 {MARKUP} </script><b>{{{{ 7*7 }}}}</b> &amp; name"
PHONE = {"width": 360, "height": 740}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    """Afterwards, it must have had no errors, loaded nothing from elsewhere and run no markup."""
    page, faults = browser.new_page(), []
    page.on("console", lambda x: x.type in ("error", "warning") and faults.append(x.text))
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on(
        "request", lambda x: re.match("file:|blob:|http://127.0.0.1", x.url) or faults.append(x.url)
    )
    page.faults = faults
    yield page
    assert not faults and not page.locator("img").count()
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.close()


@pytest.fixture(scope="module")
def server(zoo):
    with serving(zoo.values(), max_output_tokens=100_000) as client:
        yield client


def test_the_report_shows_77_labels_legibly_and_markup_as_text(page, bert):
    rows = [
        {"text": f"{x['text']} {HOSTILE}", "label": f"{MARKUP} {n % 77}"}
        for n, x in enumerate(reviews(308))
    ]
    headway.train("classify", rows, valid=rows, base=bert, steps=4, out="<i>m", quiet=True)
    page.goto(Path("<i>m.report.html").resolve().as_uri())
    expect(page.locator("h1")).to_have_text("<i>m")
    expect(page.locator("#mistakes td").first).to_contain_text(HOSTILE)
    expect(page.locator("#classes tbody th").first).to_contain_text(MARKUP)
    boxes = page.locator('#confusion text[text-anchor="end"]').evaluate_all(
        "labels => labels.map(x => x.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) == 77 and min(box["height"] for box in boxes) >= 10
    assert min(box["left"] for box in boxes) >= page.locator("#confusion svg").bounding_box()["x"]
    assert boxes[-1]["top"] - boxes[0]["top"] >= 76 * 10


def inked(canvas):
    return len(canvas.evaluate("x => x.toDataURL()"))


def test_the_attention_page_follows_the_pointer_and_the_keyboard(page, zoo):
    (found := headway.load(zoo["talker"]).attention(HOSTILE)).save("a.html")
    page.goto(Path("a.html").resolve().as_uri())
    expect(page.locator(".heads canvas")).to_have_count(8)
    expect(page.locator(".flow")).to_contain_text(f"{MARKUP} </script><b>")
    for key in "Tab", "ArrowDown", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    expect(page.locator(".detail h2")).to_have_text("Layer 2, head 3")

    def assert_tells_of(place):
        weights = found.decoder.weights[1, 2, place]
        told = re.search(r"attends to: (.*?) (\d+)%", page.get_by_role("status").text_content())
        assert abs(int(told[2]) - 100 * weights.max()) < 1

    before = inked(lines := page.locator(".lines canvas"))
    page.locator(".lines ol").first.locator("li").nth(3).hover()
    assert_tells_of(3)
    assert inked(lines) < before
    page.mouse.move(0, 0)
    page.locator(".lines ol").first.focus()
    page.keyboard.press("ArrowUp")
    assert_tells_of(2)


def test_in_a_notebook_each_view_has_its_own_frame(page, zoo):
    shown = headway.load(zoo["rewriter"]).attention(f'"{MARKUP}', target="good")._repr_html_()
    page.set_content(shown * 2)
    frame = page.frame_locator("iframe").last
    frame.get_by_role("button", name="Cross").click()
    expect(frame.locator(".lines ol").first).to_contain_text("<pad>")
    expect(page.frame_locator("iframe").first.locator(".lines ol").first).not_to_contain_text(
        "<pad>"
    )


def use(page, server, model, task, **fields):
    page.goto(str(server.base_url))
    page.get_by_label("Model").select_option(model)
    page.locator("nav").get_by_role("button", name=task).press("Enter")
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))
    return page.locator(".result")


def submit(page):
    page.locator("textarea").last.press("Control+Enter")
    expect(page.locator(".result")).to_have_attribute("aria-busy", "false")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_classifying_shows_bars_and_the_words_that_mattered(page, server, zoo):
    result = use(page, server, "sorter", "Classify", text=HOSTILE)
    page.get_by_label("which words").press("Space")
    submit(page)
    expected = headway.load(zoo["sorter"], precision="fp32").classify(HOSTILE, explain=True)
    assert result.locator(".bars .text").all_text_contents() == list(expected.scores)
    assert result.locator(".number").first.text_content() == f"{expected.score:.1%}"
    assert result.locator("mark").all_text_contents() == [x.text for x in expected.explanation]
    assert result.locator(".prose").text_content() == HOSTILE


def test_answers_and_entities_are_marked_in_place_after_emoji(page, server, zoo):
    result = use(
        page, server, "finder", "Answer", context=(text := "👩👩 " + HOSTILE), text="What?"
    )
    submit(page)
    expected = headway.load(zoo["finder"], precision="fp32").answer("What?", text)
    assert result.locator("mark").text_content() == expected.answer
    result = use(page, server, "tagger", "Tag", text=text)
    submit(page)
    found = [x.text for x in headway.load(zoo["tagger"], precision="fp32").tag(text).entities]
    assert found and result.locator("mark").all_text_contents() == found
    assert result.locator(".prose").text_content() == text


def test_text_streams_until_it_is_stopped(page, server, zoo):
    result = use(page, server, "talker", "Generate", text=MARKUP, temperature=0, most=12)
    submit(page)
    expected = headway.load(zoo["talker"], precision="fp32").generate(
        MARKUP, temperature=0, max_new_tokens=12
    )
    assert result.locator(".prose").text_content() == MARKUP + expected.text
    page.locator("[name=most]").fill("100000")
    page.locator("[name=most]").press("Enter")
    page.wait_for_function("() => document.querySelector('.prose').childNodes.length > 30")
    page.get_by_role("button", name="Stop").press("Enter")
    wait_for(lambda: not metric(server, "headway_open_requests"))


def test_a_chat_remembers_its_turns(page, server):
    result = use(page, server, "talker", "Chat", text=MARKUP, most=4, temperature=0)
    submit(page)
    page.locator("textarea").fill("more")
    page.keyboard.press("Enter")
    expect(result.locator(".turn")).to_have_count(4)
    assert result.locator(".user").all_text_contents() == [MARKUP, "more"]
    page.get_by_role("button", name="New chat").click()
    expect(result).to_be_empty()


def test_a_next_word_can_be_chosen(page, server):
    result = use(page, server, "talker", "Next word", text="The")
    submit(page)
    expect(result.get_by_role("button")).to_have_count(10)
    result.get_by_role("button").first.press("Enter")
    expect(page.locator("textarea")).to_have_value(re.compile("^The.+", re.DOTALL))


@pytest.mark.parametrize(
    "model, task, shown",
    [
        ("rewriter", "Translate", ".prose"),
        ("rewriter", "Summarize", ".prose"),
        ("sorter", "Embed", ".vector i"),
        ("rewriter", "Attention", ".heads canvas"),
    ],
)
def test_the_other_pages_work_at_a_phones_width(page, server, model, task, shown):
    page.set_viewport_size(PHONE)
    result = use(page, server, model, task)
    submit(page)
    assert result.locator(shown).count() and result.bounding_box()["width"] < PHONE["width"]


def test_a_key_is_asked_for_and_a_refusal_is_shown(page, zoo):
    with serving([zoo["sorter"]], key="sesame") as server:
        page.goto(str(server.base_url))
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("sesame\n")
        submit(page)
        page.locator("textarea").fill(" ")
        page.keyboard.press("Control+Enter")
        expect(page.get_by_role("alert")).to_contain_text("the text is blank")
        assert "422" in page.faults.pop()
