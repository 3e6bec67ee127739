"""A real llama-server is recorded, and is asked again by `replay --server`."""

import os
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

import tracebench
from tests.support.cli import shares, states
from tests.support.llama import KEY, serving_llama, write_model
from tests.support.recordings import home
from tests.support.servers import free_port
from tracebench_libraries.servers import llama_cpp

AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 12}


def post(url, **request):
    with httpx.Client(verify=False, headers=AUTHORIZED) as client:  # It would load every certificate.
        return client.post(url, json=request)


@tracebench.decision
def ask(url, **settings):
    return post(f"{url}/v1/chat/completions", **(HELLO | settings)).status_code


@tracebench.decision
def ask_both(first, second):
    return ask(first, seed=1), ask(second, seed=1, model="gpt-4o")


def recorded(*calls, weights=None):
    """Each call is a function with no arguments. They are made in this process, which is quicker than a job."""
    with tracebench.record(raise_errors=True) as recorder:
        if weights:
            recorder.artifact("model", weights)
        for call in calls:
            call()
    return recorder.capsule.path


def parts(cli, run, component):
    """For each decision, the state and the source of the part that its server gave."""
    shown = cli.json("show", run)["decisions"]
    return [(part["state"], part["source"]) for each in shown for part in each["components"][component][:1]]


def asked_again(cli, run, url):
    verdict = cli.json("replay", run, "--server", url, code=1)
    return verdict, [each["code"] for each in verdict["findings"]]


def test_seeded_answers_replay_exact_and_diverge_against_other_weights(ran, llama):
    job = ran(
        """
        import asyncio, os, aiohttp, httpx, openai, requests, tracebench

        client, URL = openai.OpenAI(), os.environ["LLAMA"]
        HEADERS = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
        said = lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 12}

        @tracebench.step
        def pay(words):
            with open(os.environ["WORLD"] + "/payments", "a") as payments:
                payments.write("paid ")

        @tracebench.step
        def wrapped():
            return requests.post(URL + "/v1/chat/completions", json={**said("e"), "seed": 5}, headers=HEADERS).json()

        @tracebench.decision
        def decide(how):
            if how == "chat":
                pay(words := client.chat.completions.create(model="any", seed=1, **said("a")).choices[0].message.content)
                return words
            if how == "stream":
                chunks = client.chat.completions.create(model="any", seed=2, stream=True, **said("b"))
                return [each.choices[0].delta.content for each in chunks]
            if how == "greedy":
                return client.completions.create(model="any", prompt="c", max_tokens=12, temperature=0).choices[0].text
            if how == "embeddings":
                return client.embeddings.create(model="any", input=["d", "e"]).data[1].embedding
            if how == "wrapped":
                return wrapped()["id"]
            if how == "cut short":
                asked = {"prompt": "f", "n_predict": 400, "seed": 6, "stream": True}
                with httpx.stream("POST", URL + "/completion", json=asked, headers=HEADERS) as response:
                    return [line for line, _ in zip(response.iter_lines(), range(12))]
            return "no call"

        @tracebench.decision
        async def waiting():
            async with aiohttp.ClientSession(URL, headers=HEADERS) as session:
                asked = {"prompt": "g", "max_tokens": 12, "seed": 7, "stream": True}
                return await (await session.post("/v1/completions", json=asked)).text()

        for how in ("chat", "stream", "greedy", "embeddings", "wrapped", "cut short", "no call"):
            decide(how)
        asyncio.run(waiting())
        """,
        files={"tracebench.toml": f"names.model.artifacts = ['{llama.file.parent}/*.gguf']"},
    )
    audit = job.audit()
    model, runtime = audit["components"]["model"], audit["components"]["runtime_digest"]
    build = httpx.get(f"{llama.url}/props", headers=AUTHORIZED).json()["build_info"]
    assert shares(audit, "reconstructable_pct") == [100] * 3 and "its weights are sha256:" in model["source"]
    assert f"llama.cpp {build}" in runtime["source"]
    assert llama.file.read_bytes() in (each.read_bytes() for each in home().rglob("*") if each.is_file())

    same = job.replayed("--server", f"{llama.url}/v1/", "--attach")
    assert (same["counts"], same["decisions"]) == ({"exact": 7}, 8), same["findings"]
    assert same["server"] == {"address": llama.url, "build": build, "calls": 7}
    assert (same["steps"]["rerun"], same["runtime_differences"]) == (7, [])
    assert "http" not in same["steps_by_kind"] and same["steps_by_kind"]["step"] == 2
    assert job.audit()["proof"]["state"] == "untried"

    other, codes = asked_again(job.cli, job.run, llama.other_url)
    assert (other["counts"], set(codes)) == ({"diverged": 7}, {"step_differs"})
    assert other["runtime_differences"] == ["the server's default top_k was 40, and is 30"]
    shown = job.cli("replay", job.run, "--server", llama.other_url, "--attach").out
    assert f"Sent again: 7 calls to {llama.other_url} (build {build})" in shown
    assert job.audit()["proof"]["state"] == "untried"
    gate = job.cli("audit-run", job.run, "--require", "365", "--level", "reconstructable")
    assert gate.code == job.cli("verify", job.run).code == 0
    assert Path("payments").read_text() == "paid " and not job.holds(KEY)
    assert not job.holds(f'{job.answers()[0]}", "length'), "a verdict quotes an answer"


def test_without_its_code_a_decision_is_not_called_exact(cli, llama):
    verdict, _ = asked_again(cli, recorded(lambda: ask(llama.url, seed=1)), llama.url)
    assert verdict["counts"] == {"not_replayable": 1}
    assert verdict["findings"][0]["reason"].startswith("the server gave the same answers, but")


@pytest.mark.parametrize(
    ("settings", "state"),
    [
        ({}, "missing"),
        ({"seed": -1}, "missing"),
        ({"temperature": 0, "xtc_probability": 0.5}, "missing"),
        ({"seed": 0}, "preserved"),
        ({"top_k": 1, "seed": None}, "preserved"),
    ],
)
def test_a_request_that_samples_needs_a_seed(cli, llama, settings, state):
    run = recorded(lambda: ask(llama.url, **settings))
    assert states(cli.audit(run))["random_seed"] == state
    assert cli.json("show", run)["decisions"][0]["steps"][0]["request"]["body"] == {**HELLO, **settings}
    assert asked_again(cli, run, llama.other_url)[1] == ["unseeded" if state == "missing" else "step_differs"]


def test_weights_count_only_if_they_are_those_that_the_server_has(cli, llama):
    renamed = shutil.copy(llama.file, "renamed.bin")
    found = {
        name: cli.audit(recorded(lambda: ask(llama.url, seed=1), weights=file))["components"]["model"]
        for name, file in {"none": None, "renamed": renamed, "other": llama.other_file}.items()
    }
    assert [each["state"] for each in found.values()] == ["reference", "preserved", "missing"]
    assert "names.model" in found["none"]["fix"] and "no bound file has the bytes" in found["other"]["source"]


def test_a_listed_file_that_is_not_there_is_named_as_the_cause(cli, llama):
    Path("tracebench.toml").write_text("names.model.artifacts = 'tniy.gguf'")
    [(state, source)] = parts(cli, recorded(lambda: ask(llama.url, seed=1)), "model")
    assert state == "reference" and "matches no file" in source


def test_the_weights_of_a_server_on_another_machine_are_matched_by_name_and_shape(cli, llama):
    for folder in ("wider", "cut"):
        os.mkdir(folder)
    Path("cut/tiny.gguf").write_bytes(llama.file.read_bytes()[:2000])
    wider, renamed = write_model("wider/tiny.gguf", 0, width=64), shutil.copy(llama.file, "renamed.gguf")
    port = free_port()

    def models(served, *bound):
        with serving_llama(path := Path(shutil.copy(served, ".")).absolute(), port=port) as url:
            path.unlink()
            runs = [recorded(lambda: ask(url, seed=1), weights=each) for each in bound]
        return [cli.audit(each)["components"]["model"] for each in runs]

    found = models(llama.file, llama.file, wider, renamed, "cut/tiny.gguf")
    assert models(llama.other_file, llama.file)[0]["state"] == "reference", "it has restarted"
    assert found[0]["state"] == "preserved" and "only by their name and shape" in found[0]["warning"]
    for each, why in zip(found[1:], ("another size", "has the name", "damaged"), strict=True):
        assert each["state"] == "missing" and why in each["source"]


def test_a_restart_with_other_weights_does_not_keep_the_binding(cli, llama):
    served, port = Path(shutil.copy(llama.file, ".")).absolute(), free_port()
    with ExitStack() as running:

        def restart(*flags):
            running.close()
            running.enter_context(serving_llama(served, *flags, port=port))

        def call():
            ask(f"http://127.0.0.1:{port}")

        run = recorded(
            *(lambda: restart("--seed", "3"), call),
            *(lambda: os.replace(shutil.copy(llama.other_file, "new"), served), call),
            *(restart, call),
            weights=served,
        )
    first, replaced, restarted = parts(cli, run, "model")
    assert (first[0], replaced[0], restarted[0]) == ("preserved", "missing", "missing")
    assert "has changed since the server loaded it" in replaced[1] and "has the bytes" in restarted[1]
    assert cli.audit(run)["components"]["random_seed"]["decisions"] == 1, "the server's own seed counts"


def test_a_server_that_does_not_describe_itself_is_a_gap_and_is_left_alone(cli, llama, monkeypatch):
    asked, release = [], threading.Event()
    monkeypatch.setattr(llama_cpp.LlamaCppServer, "describe", lambda *_: (asked.append(1), release.wait())[2])
    monkeypatch.setattr(llama_cpp, "_TIMEOUT_SECONDS", 0.05)
    try:
        run = recorded(*[lambda: ask(llama.url, seed=1)] * 3, weights=llama.file)
    finally:
        release.set()
    found = states(cli.audit(run))
    assert (found["model"], found["runtime_digest"], len(asked)) == ("reference", "missing", 1)


def test_another_server_is_a_hosted_model_and_is_never_asked_about_itself(cli, llama, provider):
    hosted = os.environ["PROVIDER"]
    alone = recorded(lambda: ask(hosted, seed=1), weights=llama.file)
    assert "provider's machines" in cli.audit(alone)["components"]["runtime_digest"]["source"]
    assert provider.requests == ["/v1/chat/completions"]
    verdict, codes = asked_again(cli, alone, hosted)
    assert (codes, verdict["server"]["build"]) == (["step_differs"], None)
    assert "answer number 1" in verdict["findings"][0]["recorded"]

    both = recorded(lambda: ask_both(llama.url, hosted))
    before, (verdict, _) = len(provider.requests), asked_again(cli, both, llama.url)
    assert (verdict["server"]["calls"], len(provider.requests)) == (1, before)
    assert "were not sent again" in str(verdict["notes"]) and verdict["verdict"] != "diverged"


def test_the_prompt_cache_is_put_back(cli, llama):
    """Log-probabilities show the least change in rounding."""
    evict = lambda: post(f"{llama.url}/completion", prompt=[0], n_predict=1)  # noqa: E731
    run = recorded(evict, lambda: ask(llama.url, seed=1, logprobs=True))
    verdict, _ = asked_again(cli, run, llama.url)
    assert "prompt cache was restored" in str(verdict["notes"])
    assert verdict["findings"][0]["reason"].startswith("the server gave the same answers")


def test_an_answer_from_the_prompt_cache_is_a_gap_and_the_same_weights_do_not_diverge(
    cli, llama, monkeypatch
):
    cold, warm = (
        recorded(lambda each=each: ask(llama.url, seed=1, cache_prompt=each), weights=llama.file)
        for each in (False, True)
    )
    assert [states(cli.audit(each))["batch_fingerprint"] for each in (cold, warm)] == ["preserved", "missing"]
    assert asked_again(cli, warm, llama.other_url)[1] == ["step_differs"]
    # This model is too small for its cache to change a token, so the change is made up.
    monkeypatch.setattr("tracebench.replay.server.compare_answers", lambda *_: "other texts")
    with serving_llama(shutil.copy(llama.file, Path.cwd())) as restarted:
        found = [
            asked_again(cli, *each)[1] for each in ((warm, llama.url), (warm, restarted), (cold, restarted))
        ]
    assert found == [["partial_batch"], ["partial_batch"], ["step_differs"]]


def test_a_request_whose_secret_was_masked_does_not_diverge(cli, llama):
    said = [{"role": "user", "content": f"my key is {KEY}"}]
    run = recorded(lambda: ask(llama.url, seed=1, messages=said, logprobs=True))
    assert asked_again(cli, run, llama.url)[1] == ["payload_not_kept"]


def test_a_replay_that_cannot_ask_says_why_and_attaches_nothing(cli, llama, monkeypatch):
    run = recorded(lambda: ask(llama.url, seed=1))

    def replay(url, run=run):
        return cli("replay", run, "--attach", "--server", url)

    replay(f"http://127.0.0.1:{free_port()}").refused(3, "did not answer")
    replay(llama.url, recorded(lambda: ask(llama.url, n=9))).refused(2, "nothing to send")
    for url in ("", "127.0.0.1:8080", "http://127.0.0.1:port"):
        replay(url).refused(2, "such as http://")
    replay(llama.url.replace("//", "//me:word@")).refused(2, "no login")
    monkeypatch.delenv("TRACEBENCH_SERVER_KEY")
    replay(llama.url).refused(3, "TRACEBENCH_SERVER_KEY")
    assert not list(home().rglob("verdicts/*"))


def test_a_trace_of_one_call_is_asked_again_and_its_runtime_is_not_the_clients(cli, llama, lab):
    import mlflow
    import openai

    tracebench.autolog()
    mlflow.openai.autolog()
    try:
        with mlflow.start_run() as run:
            create = openai.OpenAI().chat.completions.create
            create(model="any", **HELLO, seed=1, extra_body={"top_k": 5})
            list(create(model="any", **HELLO, seed=2, stream=True, logprobs=True))
    finally:
        mlflow.openai.autolog(disable=True)
    components = cli.audit(run.info.run_id)["components"]
    assert "served by llama.cpp" in components["model"]["source"]
    assert (components["model"]["state"], components["runtime_digest"]["state"]) == ("reference", "missing")
    assert cli.json("replay", run.info.run_id, "--server", llama.url)["counts"] == {"exact": 2}
    assert asked_again(cli, run.info.run_id, llama.other_url)[0]["counts"] == {"diverged": 2}
