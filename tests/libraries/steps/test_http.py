"""Requests are steps, with the real clients against a server on loopback."""

import pytest

from tests.support.cli import shares, states
from tracebench_libraries.steps.exchanges import _model_asked


def test_each_client_replays_with_its_errors_and_its_compression(ran, provider):
    job = ran("""
        import asyncio, os, aiohttp, httpx, httpx2, requests, urllib3, tracebench

        URL, session = os.environ["PROVIDER"], requests.Session()

        def tried(call):
            try:
                return call()
            except (httpx.HTTPError, httpx2.HTTPError, requests.RequestException) as error:
                return type(error).__name__

        @tracebench.decision
        def plain():
            found = []
            for client in (httpx, httpx2, requests, session):
                first = client.post(URL + "/zipped?a=1", json={"b": 1})
                found += [first.json(), first.headers["x-score"], client.post(URL, data={"c": "d"}).text]
                found += [tried(lambda: client.get(URL + each).raise_for_status()) for each in ("/absent", "/broken")]
                found.append(tried(lambda: client.get(URL + "/slow?1", timeout=0.05)))
            with requests.get(URL, stream=True) as streamed:
                found += streamed.iter_lines()
            return found, urllib3.request("GET", URL + "/zipped").json(), requests.post(URL, files={"f": b"x"}).ok

        @tracebench.decision
        async def waiting():
            async with httpx.AsyncClient() as client, aiohttp.ClientSession(URL) as other:
                found = [(await client.get(URL + "/zipped")).json()]
                async with other.post("/zipped", json={"a": 1}, params={"b": 2}) as response:
                    found += [await response.json(), response.status, response.headers["x-score"]]
                async with other.get("/") as response:
                    found += [line async for line in response.content]
                for path in ("/absent", "/broken"):
                    try:
                        await (await other.get(path, raise_for_status=True)).text()
                    except aiohttp.ClientError as error:
                        found.append(type(error).__name__)
                return found

        plain(), asyncio.run(waiting())
    """)
    asked, [plain, waiting] = len(provider.requests), job.answers()
    assert plain[0][3:6] == ["HTTPStatusError", "RemoteProtocolError", "ReadTimeout"]
    assert waiting[-2:] == ["ClientResponseError", "ClientPayloadError"]
    assert job.assert_exact(2)["steps"]["from_record"] == asked == len(provider.requests)
    step = job.shown()[0]["steps"][0]
    assert (step["name"], step["request"]) == ("POST /zipped", {"query": "a=1", "body": {"b": 1}})
    assert '"number": 1' in step["output"]["body"] and shares(job.audit()) == [100] * 3


def test_hosted_models_are_proved_from_the_record_and_score_as_reconstructable(ran, provider):
    job = ran("""
        import asyncio, os, anthropic, httpx, openai, tracebench

        client, claude, aclient = openai.OpenAI(), anthropic.Anthropic(), openai.AsyncOpenAI()
        asking = lambda text: {"model": "gpt-4o", "messages": [{"role": "user", "content": text}], "max_tokens": 9}

        @tracebench.step
        def done_reading():
            httpx.get(os.environ["PROVIDER"] + "/read")

        @tracebench.step
        def wrapped(text):
            return client.chat.completions.create(**asking(text))

        @tracebench.decision
        def decide(how):
            if how == "wrapped":
                yield wrapped("hello").choices[0].message.content
            elif how == "retried":
                yield client.chat.completions.create(**asking("busy")).choices[0].message.content
                yield claude.messages.create(**asking("busy")).content[0].text
            else:
                for at, chunk in enumerate(client.chat.completions.create(**asking("wait for me"), stream=True)):
                    yield chunk.choices[0].delta.content
                    if not at:
                        done_reading()
                with claude.messages.stream(**asking("hello")) as stream:
                    yield from stream.text_stream

        @tracebench.decision
        async def twice():
            answers = await asyncio.gather(*(aclient.chat.completions.create(**asking("same")) for _ in range(3)))
            return [each.choices[0].message.content for each in answers]

        for how in ("wrapped", "retried", "streamed"):
            list(decide(how))
        asyncio.run(twice())
    """)
    assert "read" in provider.requests, "the stream was held back"
    asked, verdict = len(provider.requests), job.replayed("--attach")
    assert verdict["counts"] == {"exact": 4} and len(provider.requests) == asked, str(verdict["findings"])
    assert "no hosted model was called again" in str(verdict["notes"])
    audit = job.audit()
    assert (shares(audit), shares(audit, "reconstructable_pct")) == ([0] * 3, [100] * 3)
    assert (audit["proof"]["state"], states(audit)["model"]) == ("proved", "pinned")
    assert job.kinds()[:2] == [["step", "http"], ["http"] * 4] and not job.holds("dummy-key-of-the-provider")


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("/v1/models/risk/versions/3:predict", "risk"),
        ("/v2/models/risk/infer", "risk"),
        ("/v1/projects/p/locations/eu/endpoints/81:rawPredict", "81"),
        ("/serving-endpoints/risk/invocations", "risk"),
        ("/invocations", "an unnamed model"),
        ("/v1/models/risk/labels", None),
    ],
)
def test_a_model_server_is_known_by_its_path(path, model):
    assert _model_asked(path, {}) == model
