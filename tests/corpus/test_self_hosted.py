"""A job that needs a llama-server, and so is not among `jobs/`."""

from pathlib import Path

from tests.corpus.harness import Job

WRITES_LETTERS = """
import os
import requests, tracebench
from office import applicants, decided, run

URL, HEADERS = os.environ["LLAMA"], {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}

@tracebench.decision(subject="who")
def letter(who):
    asked = {"prompt": f"Dear {who},", "max_tokens": 8, "seed": 1, "cache_prompt": False}
    return requests.post(URL + "/v1/completions", json=asked, headers=HEADERS).json()["choices"][0]["text"]

with run():
    for who in applicants(3).id:
        decided([who], [letter(who)])
"""


def test_a_job_with_a_self_hosted_model_passes_the_five_checks(cli, llama, monkeypatch):
    (config := Path("weights.toml").absolute()).write_text(f"names.model.artifacts = '{llama.file}'")
    monkeypatch.setenv("TRACEBENCH_CONFIG", str(config))
    job = Job(WRITES_LETTERS, cli, None, "none")
    job.check_all()
    assert job.replayed("--server", llama.url)["counts"] == {"exact": 2}
