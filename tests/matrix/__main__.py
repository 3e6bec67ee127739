"""Runs tests on the oldest and the newest supported libraries: `python -m tests.matrix [--smoke] [STACK]`."""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

from tests.matrix.stacks import STACKS, Failed, Stack, run

SMOKE = (
    "tests/torch_adapter/capturing/test_capture.py::test_an_adapter_on_a_classifier_and_its_being_turned_off_are_replayed",
    "tests/torch_adapter/capturing/test_capture.py::test_a_given_config_is_merged_with_the_models_own_as_the_library_does",
    "tests/torch_adapter/replay/test_replay.py::test_one_pass_finds_no_shortfall_in_honest_tokens",
    "tests/torch_adapter/replay/test_replay.py::test_tf32_and_the_other_switches_are_restored_and_then_put_back",
    "tests/mlflow_adapter/backends/test_every_store.py::test_a_whole_run_is_read_and_left_as_it_was[sqlite]",
    "tests/mlflow_adapter/autolog/test_autolog.py::test_prompts_seeds_and_traces_become_evidence_and_a_hosted_model_is_not_replayable",
    "tests/capture/test_trackers.py::test_a_wandb_run_made_with_create_new_gets_the_rows_and_two_at_once_get_a_gap",
)
ALSO = {
    "oldest": (
        "tests/mlflow_adapter/backends/test_every_store.py::test_a_whole_run_is_read_and_left_as_it_was[server]",
        "tests/corpus/test_corpus.py::test_a_job_passes_the_five_checks[loaded_pipeline-mlflow]",
    ),
    "newest": ("tests/matrix/years_later.py",),
}
FULL = (
    "tests/corpus",
    "tests/torch_adapter",
    "tests/libraries/models/test_torch.py",
    "tests/capture/test_session.py",
    "tests/capture/test_trackers.py",
    "tests/capture/test_unsupported.py",
    "tests/mlflow_adapter/autolog",
    "tests/mlflow_adapter/backends/test_every_store.py",
    "tests/mlflow_adapter/evidence",
    "tests/mlflow_adapter/test_traces.py",
    "tests/wandb_adapter/autolog",
    "tests/wandb_adapter/evidence",
    "tests/wandb_adapter/offline",
)
_FOR_JOBS = (
    "catboost",
    "fastapi",
    "gguf",
    "httpx",
    "langchain-openai",
    "langgraph",
    "lightgbm",
    "onnx",
    "onnxruntime",
)
NEEDS = {"oldest": _FOR_JOBS, "newest": (*_FOR_JOBS, "sentence-transformers>=6")}
_OTHER_SERVERS = ("postgres", "bucket", "s3", "shared_store")
LEFT_OUT = {
    "oldest": (
        *_OTHER_SERVERS,
        # sentence-transformers 6 needs transformers 5.
        "sentences",
        "each_text_that_is_encoded",
        # These set up what MLflow 3.1 lacks: links to runs, an export queue, a table of spans, and skops files.
        "linked_to_a_watched_run",
        "overflows_the_export_queue",
        "(no_spans_is_still_a_decision and sqlite)",
        "pickles_need_trust",
        # It names a deleted trace by its id, which in MLflow 3.1 looks like a run's.
        "outlive_their_tracker",
        # Its GPT-2 was recorded under transformers 5, and 4 needs a tensor that 5 no longer has.
        "capsule_of_version_1",
        # Its settings were recorded under transformers 5, and 4 refuses those that are left unset.
        "sample_of_version_2_still_replays",
        # torch 2.4 cannot put transformers' output classes into one graph.
        "compiles_whole",
    ),
    "newest": _OTHER_SERVERS,
}
"""Parts of the names of the tests that a stack does not run."""
MARKS = {"oldest": "not cuda and not wandb_server", "newest": "not cuda"}


def pytest(stack: Stack, *arguments: str) -> None:
    report = stack.prefix / "report.xml"
    run(stack.python, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={report}", *arguments)
    if skipped := [each.get("name") for each in ElementTree.parse(report).iterfind(".//testcase[skipped]")]:
        raise Failed(f"these tests were skipped: {skipped}")


def check(stack: Stack, is_smoke: bool) -> str | None:
    """Return what failed, if anything did."""
    try:
        stack.build()
        if is_smoke:
            pytest(stack, *SMOKE, *ALSO[stack.name])
        else:
            stack.add(*NEEDS[stack.name])
            pytest(
                stack,
                *FULL,
                *ALSO[stack.name],
                "-m",
                MARKS[stack.name],
                "-k",
                f"not ({' or '.join(LEFT_OUT[stack.name])})",
            )
    except Failed as error:
        return f"error: the {stack.name} stack: {error}"
    return None


def main(arguments: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", nargs="?", choices=STACKS)
    parser.add_argument("--smoke", action="store_true", help="run a few tests of each library")
    options = parser.parse_args(arguments)
    chosen = [STACKS[options.stack]] if options.stack else STACKS.values()
    with ThreadPoolExecutor() as pool:
        return "\n".join(filter(None, pool.map(lambda stack: check(stack, options.smoke), chosen))) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
