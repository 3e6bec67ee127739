"""The HTML reports, in real Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import tracebench
import tracebench_torch
from tests.support import models
from tests.support.recordings import files_holding
from tests.support.servers import program

pytestmark = pytest.mark.slow

MARKUP = """</title></td><img src=x onerror="window.hit=1"><script>window.hit=1</script>"'{{7*7}}"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=[*QUIET, only_loopback]
        )
        page = browser.new_page()
        page.asked, page.errors = [], []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        yield page
        browser.close()


def diverging_run(lab):
    """Its answer depends on a class attribute, which no capsule holds."""
    model, tokenizer = models.gpt2(), models.tokenizer()
    tokenizer.add_tokens([MARKUP])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.MonkeyPatch.context() as changed, lab.run(run_name=MARKUP) as run_id:
        changed.setattr("transformers.activations.NewGELUActivation.forward", lambda _, values: -values)
        with tracebench_torch.capture(model, tokenizer):
            model.generate(**tokenizer([f"w5 {MARKUP}"], return_tensors="pt"), max_new_tokens=6)
    return run_id


def contrast(page, selector):
    def luminance(colour):
        parts = [float(part) / 255 for part in colour[colour.index("(") + 1 : -1].split(",")[:3]]
        linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    ground = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    inks = page.eval_on_selector_all(selector, "all => all.map(each => getComputedStyle(each).color)")
    return min(max(ground, ink) / min(ground, ink) for ink in map(luminance, inks))


def test_both_pages_keep_markup_as_text_fetch_nothing_and_fit_any_medium(lab, cli, page):
    run_id = diverging_run(lab)
    for number in (10, 9):
        lab.run_with({"model": MARKUP if number == 9 else "gpt-4o-2024-08-06"}, run_name=f"run {number}")
    assert cli("audit-run", run_id, "--replay", "--payloads", "--attach", "--output", "run.html").code == 1
    assert cli("audit", "all", "--replay", "--payloads", "--workers", "0", "--output", "fleet.html").code == 1
    assert not [file for file in files_holding(lab.files, b"w5 ") if file.name != "payloads.bin"]
    for name in ("run.html", "fleet.html"):
        page.asked.clear()
        page.goto(Path(name).resolve().as_uri())
        assert (len(page.asked), page.errors, page.evaluate("window.hit"), page.locator("img").count()) == (
            1,
            [],
            None,
            0,
        )
        headline = page.locator("main > *").first.inner_text()
        assert headline.startswith("Proof: failed" if name == "run.html" else "Proof: 1 failed")
        assert (
            page.locator("dd").first.inner_text() == f"w5 {MARKUP}" and page.locator("dd mark").count() >= 2
        )
        assert page.locator(".timeline svg").count() == 9
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert contrast(page, "h1, .quiet, .state, .alert, .gain, mark") >= 4.5
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.set_viewport_size({"width": 1030, "height": 700})  # A4, on its side.
        page.emulate_media(media="print")
        assert page.evaluate(
            "[...document.querySelectorAll('table')].every(each => each.scrollWidth <= 1030)"
        )
        page.emulate_media(media="screen")

    def shown():
        return [text.splitlines()[0] for text in page.locator("#grid tbody tr:visible th").all_inner_texts()]

    page.get_by_role("button", name="Run", exact=True).click()
    assert shown() == [MARKUP, "run 9", "run 10"]
    for _ in range(2):
        page.get_by_role("button", name="model").click()
    assert shown() == ["run 9", "run 10", MARKUP]
    page.fill("#search", "GPT-4o")
    assert shown() == ["run 10"]
    page.fill("#search", "")
    page.select_option("#state", "diverged")
    assert shown() == [MARKUP] and page.inner_text("#shown") == "1 of 3 shown"


@pytest.mark.parametrize("lab", ["server"], indirect=True)
def test_the_pages_work_inside_mlflows_artifact_viewer(lab, cli, page):
    run_id = [lab.run_with(run_name=name) for name in ("first", "second")][-1]
    assert cli("audit", lab.experiment, "--attach", "--workers", "0", "--output", "fleet.html").code == 0
    lab.client.log_artifact(run_id, "fleet.html")
    viewer = f"{lab.uri}/#/experiments/{lab.experiment}/runs/{run_id}/artifacts"
    page.goto(f"{viewer}/tracebench/audit.html")
    frame = page.frame_locator("iframe")
    expect(frame.locator("h1")).to_contain_text("At 365 days", timeout=60_000)
    page.goto(f"{viewer}/fleet.html")
    page.reload()
    frame.locator("#search").fill("second", timeout=60_000)
    expect(frame.locator("#shown")).to_have_text("1 of 2 shown")


def test_a_persons_page_names_things_folds_what_is_long_and_prints_all(
    page, cli, checkout, watched, authority
):
    app = checkout(
        app="""
        import mlflow, pandas as pd, tracebench
        from sklearn.linear_model import LogisticRegression
        model = LogisticRegression().fit(pd.DataFrame({"yearly_income": [1, 9], "debt": [3, 1]}), ["default", "repay"])

        @tracebench.step
        def credit_file(who):
            return {"notes": "Paid on time. " * 200 + "The last words."}

        @mlflow.trace
        def decide(who, question, talk):
            mlflow.update_current_trace(metadata={"mlflow.trace.user": who, "mlflow.trace.session": talk})
            credit_file(who)
            return {"approved": bool(model.predict_proba([[5, 2]])[0, 1] > 0.4)}
        """
    )
    with watched():
        for talk in ("first", "second", "first"):
            app.decide(MARKUP, f"Why {MARKUP}", talk)
        with tracebench.subjects(MARKUP):
            app.model.predict_proba([[7, 4]])
    cli.json("show", "--subject", MARKUP, "--output", "person.html", "--timestamp-root", authority.root)
    page.goto(Path("person.html").absolute().as_uri())
    assert (page.evaluate("window.hit"), page.errors, len(page.asked)) == (None, [], 1)
    assert MARKUP in page.locator("h1").inner_text()
    assert [each[:10] for each in page.locator("h3").all_inner_texts()] == [
        f"Decision {n}" for n in (1, 3, 2, 4)
    ]
    for number in (1, 4):
        text = page.locator(f"#decision-{number}").inner_text()
        assert all(
            each in text
            for each in ("yearly income", "probability of class repay", "independent timestamp shows")
        )
    hidden = page.locator("#decision-1").get_by_text("The last words.")
    expect(hidden).to_be_hidden()
    page.emulate_media(media="print")
    expect(hidden).to_be_visible()
    page.emulate_media(media="screen"), page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
