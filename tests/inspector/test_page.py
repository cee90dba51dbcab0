"""Tests for the inspector server and, in Chromium, for its web page."""

import json
import re
import shutil
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.formats.logs import make_tool_result, make_tool_use
from tests.inspector.samples import (
    ANTHROPIC_BLOCK,
    COMPACTED_ITEMS,
    EXAMPLE_PATH,
    ITEMS,
    SUMMARY,
    make_assistant_message,
    make_request_body,
    make_user_message,
)

HTML_PAYLOAD = "<img src=x onerror=alert(1)><script>alert(2)</script></pre><a href=//x.invalid>"


@pytest.fixture(scope="module")
def inspector_url(tmp_path_factory):
    command = [
        sys.executable,
        "-c",
        "from compactd.cli import main; main()",
        "inspect",
        "--no-browser",
        EXAMPLE_PATH,
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPACTD_HOME", str(tmp_path_factory.mktemp("home")))
        server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    with server:
        yield re.search(r"http://127\.0\.0\.1:\S+", server.stdout.readline())[0]
        server.terminate()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, inspector_url):
    """Yield the empty page. Fail on an uncaught exception, JavaScript dialog or cross-origin request."""
    origin, _, _ = inspector_url.partition("#")
    page = browser.new_page(viewport={"width": 1360, "height": 860})
    violations = []
    expect.set_options(timeout=30_000)
    page.on("pageerror", lambda error: violations.append(error))
    page.on("dialog", lambda dialog: (violations.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: origin in request.url or violations.append(request))
    page.goto(origin)
    yield page
    page.close()
    assert violations == []


def open_files(page, *files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Open", exact=True).click()
    chooser.value.set_files(files)
    expect(page.get_by_role("tablist")).to_be_visible()


def paste_text(page, text):
    page.get_by_role("button", name="Paste").click()
    page.get_by_role("textbox").fill(text)
    page.get_by_role("button", name="Inspect").click()


def make_upload(name, value):
    return {"name": name, "mimeType": "", "buffer": json.dumps(value).encode()}


EXAMPLE_FILE = make_upload(EXAMPLE_PATH.name, json.loads(EXAMPLE_PATH.read_bytes()))


def make_compacted_history(text, *tail):
    return [make_assistant_message({**ANTHROPIC_BLOCK, "content": text}), *tail]


def download_json(page, version):
    with page.expect_download() as download_info:
        page.get_by_role("group", name="Download").get_by_role("button", name=version).click()
    return json.loads(Path(download_info.value.path()).read_text(encoding="utf-8"))


def fetch_status_code(inspector_url, path, method="GET", **headers):
    connection = HTTPConnection(urlsplit(inspector_url).netloc, timeout=30)
    connection.request(method, path, b"[]" if method == "POST" else None, headers)
    with connection.getresponse() as response:
        assert "default-src 'none'" in response.headers["content-security-policy"]
    connection.close()
    return response.status


def test_server_requires_same_origin_and_valid_document_url(inspector_url):
    document_path = f"/documents/{urlsplit(inspector_url).fragment}"
    assert fetch_status_code(inspector_url, document_path) == 200
    assert fetch_status_code(inspector_url, document_path, Host="rebound.example") == 403
    assert fetch_status_code(inspector_url, document_path, Origin="https://elsewhere.example") == 403
    assert fetch_status_code(inspector_url, "/documents", "POST", **{"Content-Type": "text/plain"}) == 415
    assert fetch_status_code(inspector_url, "/documents/0") == 404
    assert fetch_status_code(inspector_url, "/page/app.py") == 404
    assert fetch_status_code(inspector_url, f"{document_path}/messages/9999") == 404
    assert fetch_status_code(inspector_url, f"{document_path}/lines/999999") == 404
    assert fetch_status_code(inspector_url, f"{document_path}/preview?budget=-1") == 400
    assert fetch_status_code(inspector_url, f"{document_path}/preview?budget=0") == 400


def test_page_supports_keyboard_navigation_from_timeline_to_compaction(page, inspector_url):
    page.goto(inspector_url)
    expect(page.locator(".legend")).to_contain_text("tool results")
    page.get_by_role("listbox", name="Messages").press("ArrowDown")
    expect(page.locator(".detail")).to_contain_text("Message 1")
    page.keyboard.press("3")
    expect(page.locator(".summary-text")).to_be_visible()
    default_download = download_json(page, "Compacted")
    page.get_by_label("Summary budget").press("Home")
    expect(page.locator(".controls")).to_contain_text("256 tokens")
    expect(page.locator("button.lost").first).to_be_enabled()
    page.get_by_label("Only losses").press("Space")
    expect(page.locator(".before mark.lost").first).to_be_visible()
    assert len(str(download_json(page, "Compacted")["messages"][0])) < len(
        str(default_download["messages"][0])
    )


def test_page_marks_problems_inline_and_repairs_download(page):
    paste_text(
        page,
        json.dumps([make_user_message("Hi"), make_assistant_message({**ANTHROPIC_BLOCK, "citations": None})]),
    )
    expect(page.locator(".line.bad", has_text='"citations": null')).to_contain_text("Extra inputs")
    page.get_by_role("button", name="compaction_block_misplaced").click()
    expect(page.locator(".value h2")).to_have_text("messages.1.content.0")
    assert download_json(page, "Fixed") == [make_assistant_message(ANTHROPIC_BLOCK), make_user_message("Hi")]
    expect(page.get_by_role("alert")).to_contain_text("moved this block first")
    expect(page.locator("body")).not_to_contain_text("--summarized")
    page.get_by_label("Drop the first").fill("1")
    assert download_json(page, "Fixed") == [make_assistant_message(ANTHROPIC_BLOCK)]
    assert ANTHROPIC_BLOCK["signature"] not in str(download_json(page, "Masked"))
    expect(page.get_by_role("alert")).to_contain_text(re.compile("2 opaque values.*before you share"))


def test_page_reports_error_position_for_dropped_file(page):
    files = page.evaluate_handle(
        "() => { const files = new DataTransfer();"
        "files.items.add(new File(['[{}\\n{}]'], 'bad.json')); return files; }"
    )
    page.dispatch_event("body", "drop", {"dataTransfer": files})
    expect(page.get_by_role("alert")).to_contain_text("bad.json: Invalid JSON at line 2, column 1")


def test_page_renders_transcript_html_as_text(page):
    tool_call = {**make_tool_use("a"), "name": HTML_PAYLOAD, "input": {HTML_PAYLOAD: HTML_PAYLOAD}}
    messages = [
        make_user_message(f"Please never forget these words {HTML_PAYLOAD}"),
        make_assistant_message(HTML_PAYLOAD, tool_call),
        make_user_message({**make_tool_result("a"), "content": HTML_PAYLOAD}),
    ]
    compacted = [
        make_assistant_message(
            {**ANTHROPIC_BLOCK, "content": f"# {HTML_PAYLOAD} made_up_name", HTML_PAYLOAD: 1}
        )
    ]
    open_files(page, make_upload("<b>.json", compacted), make_upload("<b>.json", messages))
    expect(page.locator("mark.invented")).to_have_text("made_up_name")
    page.locator(".before mark.lost").first.click()
    expect(page.get_by_role("dialog")).to_contain_text(HTML_PAYLOAD)
    page.keyboard.press("Escape")
    for name in ("after", "before"):
        page.get_by_role("button", name=f"<b>.json {name}").click()
        for view in ("Timeline", "JSON", "Compact", "Compare"):
            page.get_by_role("tab", name=view).click()
            expect(page.get_by_role("tabpanel")).to_contain_text(HTML_PAYLOAD)
            assert page.locator("body :is(script, a, img[src=x])").count() == 0


def test_page_searches_5000_messages_and_renders_only_visible_rows(page, file_factory):
    turns = (
        [make_user_message(f"Check order ORD-{number:05} today."), make_assistant_message("Done.")]
        for number in range(2500)
    )
    messages = [message for pair in turns for message in pair]
    messages[1201] = make_assistant_message("A Needle (x), and one more needle\n(x).")
    messages[4001] = make_assistant_message("Hay. " * 9000 + "The last needle (x).")
    open_files(page, file_factory(make_request_body(*messages)))
    match_status = page.get_by_role("search").get_by_role("status")
    selected_row = page.locator("[aria-selected=true].row")
    for view in ("JSON", "Compact", "Timeline"):
        page.get_by_role("tab", name=view).click()
        page.get_by_role("listbox").press("End")
        expect(page.get_by_role("listbox")).to_contain_text("ORD-02499")
        assert page.get_by_role("option").count() < 100
        page.keyboard.press("/")
        page.keyboard.type("ord-01777")
        expect(page.locator(".list [aria-selected=true] mark.hit")).to_have_text("ORD-01777")
    page.get_by_role("searchbox").fill("needle (x)")
    expect(match_status).to_have_text("1 of 3")
    for key, match_number, message_index in [
        ("Enter", 2, 1201),
        ("Enter", 3, 4001),
        ("Shift+Enter", 2, 1201),
    ]:
        page.keyboard.press(key)
        expect(match_status).to_have_text(f"{match_number} of 3")
        expect(selected_row.locator(".index")).to_have_text(str(message_index))
        expect(page.locator(".detail [aria-busy=false] .current")).to_be_in_viewport()
    assert "needle" not in page.url + str(page.context.storage_state())
    page.get_by_role("searchbox").fill("thread")
    expect(match_status).to_have_text("No hits")
    expect(page.locator("mark")).to_have_count(0)


@pytest.mark.parametrize(
    "text", ["A line of a log.\n" * 20_000 + "The end.", "😀x" * 60_000], ids=["multiline", "single_line"]
)
def test_page_displays_long_text_without_truncation(page, text):
    open_files(page, make_upload("long.json", [{"role": "user", "content": text}]))
    assert page.locator(".detail pre").text_content() == text
    page.get_by_role("tab", name="JSON").click()
    page.get_by_role("option").filter(has_text="content").click()
    assert page.locator(".value pre").text_content() == text


def test_paste_dialog_keeps_invalid_json_and_moves_caret_to_error(page):
    invalid_json = '[\n{"role": "user", "content": "😀" "name": "A"}]'
    paste_text(page, invalid_json)
    expect(page.get_by_role("dialog")).to_contain_text("line 2")
    expect(page.get_by_role("textbox")).to_have_value(invalid_json)
    page.keyboard.type(",")
    expect(page.get_by_role("dialog")).not_to_contain_text("line 2")
    page.get_by_role("button", name="Inspect").click()
    expect(page.get_by_role("tablist")).to_be_visible()
    page.evaluate(
        "() => { const clipboardData = new DataTransfer(); clipboardData.setData('text', '[{} {}]');"
        "document.body.dispatchEvent(new ClipboardEvent('paste', { clipboardData, bubbles: true })); }"
    )
    expect(page.get_by_role("textbox")).to_have_value("[{} {}]")


def test_page_restores_state_after_reload(page):
    open_files(
        page,
        EXAMPLE_FILE,
        make_upload("later.json", make_compacted_history("So far", make_user_message("Go on"))),
    )
    page.get_by_role("button", name="agent-conversation.json before").click()
    page.get_by_role("button", name="light and dark").click()
    page.keyboard.press("1")
    page.get_by_role("option").nth(5).click()
    page.keyboard.press("3")
    page.get_by_label("Summary budget").fill("4")
    page.get_by_label("Keep").press("Home")
    initial_download = download_json(page, "Compacted")
    page.reload()
    expect(page.locator(".controls")).to_contain_text("1,024 tokens")
    assert download_json(page, "Compacted") == initial_download
    expect(page.get_by_role("alert")).to_contain_text(re.compile("agent-conversation.*1,024 tokens.*0 turns"))
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_role("tab", name="Timeline").click()
    expect(page.locator(".detail h2")).to_have_text("Message 5")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_page_handles_invalid_or_stale_url_fragment(page):
    open_files(page, EXAMPLE_PATH)
    page.goto(f"{page.url.partition('&')[0]},gone&view=nowhere&budget=7&current=1&message=99999&theme=red")
    expect(page.get_by_role("alert")).to_contain_text("no longer open")
    expect(page.locator(".detail h2")).to_have_text("Message 40")


def test_page_downloads_compacted_file_that_passes_check(page, cli_runner):
    messages = [
        make_user_message("Hi"),
        make_assistant_message("Hello"),
        make_user_message("More"),
        make_assistant_message("Yes"),
        make_user_message(make_tool_result("a")),
        make_assistant_message("Ok"),
    ]
    open_files(page, make_upload("orphan.json", messages))
    page.get_by_role("tab", name="Compact").click()
    expect(page.locator(".note")).to_contain_text("no matching call")
    assert cli_runner("check", download_json(page, "Compacted")).exit_code == 0
    expect(page.get_by_role("alert")).to_contain_text("no matching call")


def test_problem_card_describes_repair_in_download(page):
    open_files(page, make_upload("orphan.json", [make_user_message(make_tool_result("a"))]))
    expect(page.locator(".fix")).to_contain_text("convert it to text. The Fixed download does this.")
    assert download_json(page, "Fixed")[0]["content"][0]["type"] == "text"
    open_files(
        page,
        make_upload(
            "malformed.json",
            [make_user_message(make_tool_result("a")), make_assistant_message({"type": "text"})],
        ),
    )
    expect(page.locator(".fix", has_text="leaves this to you")).to_have_count(2)


def test_page_replaces_open_file_unless_new_file_is_its_compaction(page):
    file_labels = page.get_by_role("group", name="Open files").locator("b")
    messages = [make_user_message("Read app.py"), make_assistant_message("Done"), make_user_message("Thanks")]
    open_files(page, make_upload("a.json", messages))
    open_files(page, make_upload("corrected.json", [*messages[:2], make_user_message("Thank you")]))
    expect(file_labels).to_have_text(["corrected.json"])
    page.get_by_role("button", name="Compare instead").click()
    expect(file_labels).to_have_count(2)
    open_files(
        page,
        make_upload("other.json", make_compacted_history("It is about a.rs, b.rs, c.rs, d.rs and e.rs.")),
    )
    expect(file_labels).to_have_text(["other.json"])
    # The compacted file is larger than the original and is selected first.
    open_files(
        page,
        make_upload("later.json", make_compacted_history("A long story. " * 50, messages[2])),
        make_upload("a.json", messages),
    )
    expect(file_labels).to_have_text(["a.json", "later.json"])
    open_files(page, make_upload("redone.json", make_compacted_history("It read app.py.", messages[2])))
    expect(file_labels).to_have_text(["a.json", "redone.json"])
    page.get_by_role("button", name="Open it alone").click()
    expect(file_labels).to_have_text(["redone.json"])


def test_comparison_scrolls_to_selected_item_and_opens_retained_rows(page):
    messages = json.loads(EXAMPLE_PATH.read_text(encoding="utf-8"))["messages"]
    summary = "Work went on.\n" * 80 + "See tests/made_up.py.\nEdit anything under migrations/."
    open_files(page, EXAMPLE_FILE, make_upload("later.json", make_compacted_history(summary, *messages[-2:])))
    page.get_by_role("button", name="1 file").click()
    expect(page.locator("mark.current", has_text="tests/made_up.py")).to_be_in_viewport()
    page.get_by_role("button", name="1 reversed").click()
    expect(page.locator("mark.current")).to_have_text("Edit anything under migrations/.")
    expect(page.locator(".original")).to_contain_text("Never edit anything")
    page.locator("button.lost").nth(1).click()
    expect(page.locator(".before [aria-selected=true] mark.lost")).to_be_in_viewport()
    page.get_by_role("button", name="List").first.click()
    page.get_by_role("dialog").get_by_role("button", name="the same reminder twice").click()
    expect(page.locator(".before [aria-selected=true] mark.lost")).to_contain_text("the same reminder twice")
    for view in ("Compare", "Compact"):
        page.get_by_role("button", name="agent-conversation.json before").click()
        page.get_by_role("tab", name=view).click()
        page.locator(".after .row.kept").last.click()
        expect(page.get_by_role("dialog")).to_contain_text("test_missed_day_is_caught_up")
        page.keyboard.press("Escape")


def test_preview_replaces_statistics_with_error_until_next_success(page):
    open_files(page, EXAMPLE_PATH)
    page.get_by_role("tab", name="Compact").click()
    expect(page.locator(".savings")).to_be_visible()
    page.route("**/preview?*", lambda route: route.abort(), times=1)
    page.get_by_label("Keep").press("Home")
    expect(page.get_by_role("alert")).to_contain_text("has stopped")
    expect(page.locator(".savings")).to_have_count(0)
    page.get_by_label("Keep").press("ArrowRight")
    expect(page.locator(".savings")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_page_opens_messages_without_label_overflow_on_narrow_viewport(page):
    page.set_viewport_size({"width": 375, "height": 700})
    open_files(
        page,
        EXAMPLE_FILE,
        make_upload(
            "a later file with a long name.json", make_compacted_history("So far", make_user_message("Go on"))
        ),
    )
    page.get_by_role("button", name="agent-conversation.json before").click()
    for view in ("Timeline", "JSON", "Compact", "Compare"):
        page.get_by_role("tab", name=view).click()
        page.get_by_role("listbox").press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog").locator("pre").first).to_be_in_viewport()
        page.keyboard.press("Escape")
        labels = page.locator("html, h2, button, .chip b, .card > header, .legend span, .badge, .figure")
        find_overflow_script = (
            "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.textContent)"
        )
        assert labels.evaluate_all(find_overflow_script) == []


def test_page_displays_and_compares_compactd_item(page):
    open_files(page, make_upload("after.json", COMPACTED_ITEMS), make_upload("before.json", ITEMS))
    expect(page.locator(".summary-text")).to_have_text(SUMMARY)
    page.keyboard.press("2")
    page.get_by_role("option").filter(has_text="encrypted_content").click()
    expect(page.locator(".value")).to_contain_text("Answer in French.")


def test_page_theme_follows_color_scheme_and_toggle(page):
    def get_background_color():
        return page.evaluate("getComputedStyle(document.documentElement).backgroundColor")

    light_color = get_background_color()
    page.emulate_media(color_scheme="dark")
    assert get_background_color() != light_color
    page.get_by_role("button", name="light and dark").click()
    assert get_background_color() == light_color
