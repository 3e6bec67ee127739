"""What the corpus's jobs share: made-up applicants, their tracker, and the file in which a job states its truth."""

import atexit
import json
import os
import random
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

FOLDER = Path(os.environ["CORPUS"])
WORLD = FOLDER / "world"
"""Stands for everything outside the job, such as a ledger of payments."""
DEVICE = os.environ.get("CORPUS_DEVICE", "cpu")
FEATURES = ["income", "debts"]

random.seed(1)
np.random.seed(1)


def applicants(count=12, start=0):
    numbers = range(start, start + count)
    return pd.DataFrame(
        {
            "id": [f"customer-{n:04}" for n in numbers],
            "income": [n * 37 % 101 + 0.5 for n in numbers],
            "debts": [float(n % 7) for n in numbers],
        }
    )


def fitted(estimator, *steps):
    """A pipeline that takes applicants as they are. It is trained on other people than those whom jobs score."""
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline

    past = applicants(60, 1000)
    return make_pipeline(make_column_transformer(("passthrough", FEATURES)), *steps, estimator).fit(
        past, past.income > 50
    )


def logged(flavor, **model):
    import mlflow

    with mlflow.start_run(experiment_id=_experiment()):
        return getattr(mlflow, flavor).log_model(name="model", pip_requirements=[], **model).model_uri


def loaded_pyfunc(model):
    import mlflow

    return mlflow.pyfunc.load_model(logged("pyfunc", python_model=model))


def _experiment():
    import mlflow

    found = mlflow.get_experiment_by_name("corpus")
    return (
        found.experiment_id
        if found
        else mlflow.create_experiment("corpus", str(FOLDER / "tracker/artifacts"))
    )


@contextmanager
def run():
    """The run that is checked. The job's random state is printed at its exit, since capture must not change it."""
    atexit.register(lambda: print(random.random(), np.random.rand()))
    if os.environ["CORPUS_TRACKER"] == "none":
        yield
    elif os.environ["CORPUS_TRACKER"] == "wandb":
        import wandb

        with wandb.init(project="corpus"):
            yield
    else:
        import mlflow

        with mlflow.start_run(experiment_id=_experiment()) as started:
            (FOLDER / "run").write_text(started.info.run_id)
            yield


def decided(subjects, answers):
    """State that each of these people (or None) got this answer."""
    if hasattr(answers, "columns"):
        answers = answers.to_dict("records")
    pairs = zip(subjects, answers.tolist() if hasattr(answers, "tolist") else answers, strict=True)
    with (FOLDER / "truth").open("a") as truth:
        truth.write("".join(json.dumps({"subject": who, "answer": answer}) + "\n" for who, answer in pairs))
