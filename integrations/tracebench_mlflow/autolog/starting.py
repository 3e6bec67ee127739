"""The tags that a watched run starts with, and the run that holds decisions made outside any."""

import sys
from functools import cache

from tracebench.environment.runtime import describe_runtime
from tracebench.store import strict_json
from tracebench.store.blobs import digest_of


@cache
def runtime_tags() -> dict[str, str]:
    runtime = describe_runtime()
    source = runtime["source"]
    return {
        "tracebench.runtime": f"sha256:{digest_of(strict_json.canonical(runtime))}",
        "tracebench.source": f"{source['commit']} ({'clean' if source['clean'] else 'changed'})"
        if source
        else "not in git",
    }


def open_service_run(experiment: str) -> tuple[str, str]:
    from tracebench.evidence.interface import Access
    from tracebench_mlflow.backends.connect import connect

    mlflow = sys.modules["mlflow"]
    uri = mlflow.get_tracking_uri()
    connect(uri, Access(write=True), in_job=True)  # Fails fast where MLflow would retry for minutes.
    client = mlflow.MlflowClient(uri)
    if client.get_experiment_by_name(experiment) is None:
        try:
            client.create_experiment(experiment)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    run = client.create_run(client.get_experiment_by_name(experiment).experiment_id, tags=runtime_tags())
    return uri, run.info.run_id
