"""Sends three applications to the service's function, in an MLflow run, and prints the run's id."""

import mlflow

import tracebench

tracebench.autolog()

from service import Application, decide  # noqa: E402

with mlflow.start_run(run_name="loans") as run:
    for customer, amount in (("customer-0007", 5_000), ("customer-0017", 38_000), ("customer-0042", 12_000)):
        decide(Application(customer_id=customer, amount=amount))
print(run.info.run_id)
