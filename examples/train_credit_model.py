"""Trains a credit model, registers it, and points the alias `champion` at it. Plain MLflow."""

import mlflow
import numpy as np
import pandas as pd
import sklearn
from sklearn.linear_model import LogisticRegression

chance = np.random.default_rng()
applications = pd.DataFrame({"income": chance.normal(50, 15, 200), "debt": chance.normal(20, 8, 200)})
repaid = applications["income"] - 2 * applications["debt"] + chance.normal(0, 10, 200) > 0

with mlflow.start_run(run_name="train-credit") as run:
    logged = mlflow.sklearn.log_model(
        LogisticRegression().fit(applications, repaid),
        name="credit",
        registered_model_name="credit",
        input_example=applications.head(2),
        pip_requirements=[f"scikit-learn=={sklearn.__version__}"],
    )
mlflow.MlflowClient().set_registered_model_alias("credit", "champion", logged.registered_model_version)
print(run.info.run_id)
