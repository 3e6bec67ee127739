"""Fills an MLflow store with a small fleet of the kinds of run that teams have, for `tracebench audit`."""

import random
import subprocess
import sys
import time

import mlflow
from sklearn.linear_model import LogisticRegression

import tracebench

DAY_MS = 86_400_000
draw, client = random.Random(0), mlflow.MlflowClient()
packages = subprocess.getoutput(f"{sys.executable} -m pip list --format=freeze")
model = LogisticRegression(random_state=0).fit([[0], [1]], [0, 1])


def run(experiment, name, **params):
    """A run that began on some day of the last month."""
    began = int(time.time() * 1000) - draw.randrange(30 * DAY_MS)
    made = client.create_run(mlflow.set_experiment(experiment).experiment_id, began, run_name=name)
    client.log_batch(
        made.info.run_id, params=[mlflow.entities.Param(key, str(value)) for key, value in params.items()]
    )
    return mlflow.start_run(made.info.run_id)


def log_decisions(count):
    mlflow.log_table(
        {"request": list(range(count)), "output": [draw.random() for _ in range(count)]}, "decisions.json"
    )


with run("training", "credit-model"):
    mlflow.sklearn.log_model(
        model, name="model", registered_model_name="credit", pip_requirements=["scikit-learn==1.5.0"]
    )
client.set_registered_model_alias("credit", "champion", 1)

for number in range(14):
    count = draw.randint(200, 600)
    with run(
        "prod-credit",
        f"scoring-{number}",
        model_uri="models:/credit@champion",
        threshold=0.5,
        seed=7,
        batch_ids=list(range(count)),
    ):
        mlflow.log_text(packages, "requirements.txt")
        log_decisions(count)

for number in range(6):
    with run(
        "prod-support", f"replies-{number}", model="gpt-4o", prompt_path="prompts/reply.txt", temperature=0.7
    ):
        log_decisions(draw.randint(50, 150))

for number in range(8):
    with run("prod-fraud", f"screening-{number}"), tracebench.record() as rec:
        rec.artifact("model", text=model.coef_.tobytes() * 40)
        rec.artifact("config", text={"threshold": 0.9})
        rec.absent("prompt")
        rec.absent("index")
        amounts = [[draw.random()] for _ in range(draw.randint(200, 500))]
        rec.decisions(amounts, model.predict(amounts), seed=0)
