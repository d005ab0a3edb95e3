"""The operator's page in headless Chromium, served by a real cluster."""

import itertools
import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.checkpoints import TINY_CONTEXT, TINY_VOCABULARY
from tests.support.processes import fetch, paused, router, serve, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = '<img src="x"><b>bold</b> &amp;'
KEY = "sésame-鍵"
REPLY_TOKENS = 12

pytestmark = [pytest.mark.operations, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def cluster(tiny):
    with serve(tiny, kv_tokens=8192, threads=1, default_max_tokens=REPLY_TOKENS, default_temperature=0) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", *OFFLINE])


@pytest.fixture
def page(browser):
    """No test may make the script throw, or break the page's Content-Security-Policy."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert faults == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json["messages"]


def wait_for_reply(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator(".reply").last.text_content()


def answer_chats_with(page, *events):
    body = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    page.route("**/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def overview_after_a_request(cluster):
    cluster.complete(list(range(100)))
    return fetch(f"{cluster.url}/overview")[2]


def show(page, cluster, overview):
    page.route("**/overview", lambda route: route.fulfill(json=overview))
    page.goto(cluster.url)
    expect(page.get_by_role("status")).to_have_text("Live")


def test_it_shows_the_nodes_and_follows_a_request(page, cluster):
    page.goto(cluster.url)
    expect(page.locator(".node .name")).to_have_text(["prefill-0", "decode-0"])
    expect(page.locator(".node .pages").last).to_contain_text(f"0 of {8192 // 16} pages held")
    expect(page.locator("#sentence")).to_have_text(re.compile(r"\w+ \w+"))

    cluster.complete(list(range(50, 127)), 9)
    row = page.locator("#requests > li", has_text="77 in, 9 out")
    expect(row.locator(".outcome")).to_have_text("length")
    row.locator("summary").press("Enter")
    expect(row.get_by_text("prefill on prefill-0 · decode on decode-0")).to_be_visible()


def test_every_chart_shows_traffic(page, cluster):
    def all_show_some():
        cluster.complete([next(firsts), *range(40)])
        figures = page.locator(".chart strong").all_text_contents()
        return len(figures) == 4 and all(re.search("[1-9]", figure) for figure in figures)

    firsts = itertools.cycle(range(TINY_VOCABULARY))
    page.goto(cluster.url)
    wait_until(all_show_some)


def test_an_open_request_keeps_the_focus_while_others_arrive(page, cluster):
    cluster.complete([1, 2, 3], 5)
    page.goto(cluster.url)
    row = page.locator("#requests > li", has_text="3 in, 5 out")
    row.locator("summary").press("Enter")

    cluster.complete([1, 2, 3], 6)
    expect(page.locator("#requests > li").first).to_contain_text("3 in, 6 out")
    expect(row.locator("summary")).to_be_focused()
    expect(row.locator(".waterfall")).to_be_visible()


def test_a_waterfall_is_to_scale(page, cluster):
    overview = overview_after_a_request(cluster)
    overview["requests"][0]["phases"] = {"queue": 1, "prefill": 4, "transfer": 0.5, "first_step": 1.5, "generation": 3}
    show(page, cluster, overview)
    page.locator("summary").first.click()

    waterfall = page.locator(".waterfall").first
    expect(waterfall.locator(".figure")).to_have_text(["1 s", "4 s", "500 ms", "1.5 s", "3 s"])
    track = waterfall.locator(".steps").first.bounding_box()
    bars = [bar.bounding_box() for bar in waterfall.locator("i").all()]
    assert [(bar["x"] - track["x"]) / track["width"] for bar in bars] == pytest.approx([0, 0.1, 0.5, 0.55, 0.7], 0.01)
    assert [bar["width"] / track["width"] for bar in bars] == pytest.approx([0.1, 0.4, 0.05, 0.15, 0.3], 0.01)


def test_a_chart_is_to_scale_and_leaves_out_seconds_without_a_value(page, cluster):
    rest = {"prompt_tokens_per_s": 0, "generated_tokens_per_s": 70, "first_token_s": None}
    gaps = {61: None, 60: 0.4, 59: 0.2, 58: None, 0: 0.1}
    samples = [rest | {"age_s": age, "gap_s": gap, "longest_gap_s": gap} for age, gap in gaps.items()]
    samples[2]["prompt_tokens_per_s"] = 1000
    show(page, cluster, overview_after_a_request(cluster) | {"samples": samples})

    expect(page.locator(".chart strong")).to_have_text(["\N{EN DASH}", "100 ms", "200", "70"])
    chart = page.locator(".chart", has_text="Gap between tokens")
    expect(chart.locator(".top")).to_have_text("400 ms")
    expect(chart.locator(".line")).to_have_attribute("d", "M60,0L61,50")
    expect(chart.locator(".dots")).to_have_attribute("d", "M120,75h0")


def test_each_choice_of_a_request_has_a_row(page, cluster):
    cluster.client.completions.create(
        model=cluster.model, prompt=list(range(41)), max_tokens=2, n=3, extra_body={"ignore_eos": True}
    )
    page.goto(cluster.url)
    expect(page.locator("#requests > li", has_text="41 in, 2 out")).to_have_count(3)


def test_names_prompts_and_replies_stay_text_and_fit_a_phone(page, cluster):
    text = MARKUP + "w" * 200
    overview = overview_after_a_request(cluster) | {"model": text, "bottleneck": {"pool": None, "sentence": text}}
    overview["nodes"][0] |= {"id": text, "host": text, "state": "lost", "lost_because": text}
    overview["requests"][0] |= {"id": text, "prefill_node": text, "decode_node": text}
    answer_chats_with(page, delta(reasoning=text), delta(content=text), {"error": {"message": text}}, "[DONE]")
    page.set_viewport_size({"width": 320, "height": 640})
    show(page, cluster, overview)
    page.locator("summary").first.click()
    say(page, text)

    shown = ["#model", "#sentence", ".node .name", ".where", ".remark", ".route", ".id"]
    for selector in [*shown, ".prompt", ".thought", ".reply", ".turn .error"]:
        expect(page.locator(selector).first).to_contain_text(text)
    assert page.locator("img, b").count() == 0
    assert page.locator("html").evaluate("html => html.scrollWidth") == 320


def test_a_chat_has_turns_and_the_replies_of_the_api(page, cluster):
    first, second = ({"role": "user", "content": text} for text in ("Tell me a story.", "And then?"))
    expected = cluster.client.chat.completions.create(model=cluster.model, messages=[first]).choices[0].message.content
    page.goto(cluster.url)

    assert say(page, first["content"]) == [first]
    assert wait_for_reply(page) == expected
    expect(page.locator(".ending")).to_contain_text(f"{REPLY_TOKENS} tokens")
    assert say(page, second["content"]) == [first, {"role": "assistant", "content": expected}, second]

    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator(".turn")).to_have_count(0)
    assert say(page, second["content"]) == [second]


def test_a_reply_shows_as_it_comes_and_stop_cancels_it(page, cluster):
    def endless(route):
        limits = {"max_tokens": TINY_CONTEXT - 100, "ignore_eos": True}
        route.continue_(post_data=route.request.post_data_json | limits)

    page.route("**/chat/completions", endless)
    page.goto(cluster.url)
    [decode] = cluster.nodes("decode")
    with page.expect_response("**/chat/completions"):
        say(page, "Go on.")

    wait_until(lambda: fetch(f"{cluster.url}/overview")[2]["requests"][0]["generated_tokens"] > REPLY_TOKENS)
    with paused(decode["pid"]):
        expect(page.locator(".reply")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".ending")).to_have_text("Stopped")

    expect(page.locator(".outcome").first).to_have_text("cancelled")
    cluster.wait_until_idle()


def test_a_refused_prompt_shows_the_cause_and_stays_out_of_the_history(page, cluster):
    too_long = "q " * TINY_CONTEXT
    page.goto(cluster.url)
    say(page, too_long)

    expect(page.locator(".turn .error")).to_contain_text(f"maximum context length is {TINY_CONTEXT}")
    expect(page.get_by_label("Message")).to_have_value(too_long)
    assert say(page, "Hello") == [{"role": "user", "content": "Hello"}]


def test_a_stream_that_breaks_off_says_so(page, cluster):
    answer_chats_with(page, delta(content="Once upon"))
    page.goto(cluster.url)
    say(page, "Hello")

    assert wait_for_reply(page) == "Once upon"
    expect(page.locator(".turn .error")).to_contain_text("connection")


def test_it_asks_for_the_key_before_it_shows_anything(page, tiny):
    with router(tiny, api_key=KEY, served_model_name="private-name", queue_timeout=0.1) as cluster:
        page.goto(cluster.url)
        key = page.get_by_label("API key")
        expect(key).to_be_focused()

        key.fill("wrong")
        key.press("Enter")
        expect(page.get_by_text("That key was not accepted.")).to_be_visible()
        assert "private-name" not in page.content()

        key.fill(KEY)
        key.press("Enter")
        expect(page.get_by_text("private-name")).to_be_visible()
        expect(page.get_by_text("No node has joined.")).to_be_visible()
        expect(page.get_by_text("No requests yet.")).to_be_visible()
        expect(key).to_be_hidden()

        say(page, "Hello")
        expect(page.locator(".turn .error")).to_contain_text("decode node")
        assert page.url == f"{cluster.url}/"


def test_it_says_when_the_router_is_silent_and_comes_back(page, tiny):
    with router(tiny) as cluster:
        page.goto(cluster.url)
        expect(page.get_by_role("status")).to_have_text("Live")

        with paused(cluster.process.popen.pid):
            expect(page.get_by_role("status")).to_have_text("Disconnected")
            expect(page.get_by_role("alert")).to_contain_text("These figures are from")

        expect(page.get_by_role("status")).to_have_text("Live")
        expect(page.get_by_role("alert")).to_have_count(0)


@pytest.mark.parametrize("path", ["/tools/pd", "/tools/pd/"])
def test_behind_a_prefix_it_loads_nothing_from_outside_it(page, cluster, path):
    prefix = f"{cluster.url}/tools/pd"
    asked = set()

    def proxy(route):
        asked.add(route.request.url)
        route.fulfill(response=route.fetch(url=cluster.url + route.request.url.removeprefix(prefix)))

    page.route(f"{cluster.url}/**", proxy)
    page.on("request", lambda request: asked.add(request.url))
    page.goto(cluster.url + path)
    say(page, "Hello")

    assert wait_for_reply(page)
    assert asked == {cluster.url + path, f"{prefix}/overview", f"{prefix}/v1/chat/completions"}
    page.unroute_all(behavior="ignoreErrors")


@pytest.mark.parametrize("cause", ["hidden", "paused"])
def test_it_does_not_poll_while(page, cluster, cause):
    def toggle():
        if cause == "paused":
            page.locator("#pause").click()
        else:  # A headless tab is never hidden.
            page.evaluate("Object.defineProperty(document, 'hidden', {value: !document.hidden, configurable: true})")
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    page.clock.install()
    page.goto(cluster.url)
    expect(page.get_by_role("status")).to_have_text("Live")
    toggle()

    page.evaluate("window.calls = 0; const real = fetch; fetch = (...all) => (calls++, real(...all)); null")
    page.clock.run_for(10_000)
    assert page.evaluate("calls") == 0

    toggle()
    wait_until(lambda: page.evaluate("calls") >= 2)
