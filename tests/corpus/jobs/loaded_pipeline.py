"""A logged pipeline scores a batch, and then its last step is called by itself."""

import mlflow
from sklearn.linear_model import LogisticRegression

from office import applicants, decided, fitted, logged, run

uri = logged("sklearn", sk_model=fitted(LogisticRegression()), serialization_format="cloudpickle")
with run():
    pipe, rows = mlflow.sklearn.load_model(uri), applicants(37)
    decided(rows.id, pipe.predict_proba(rows))
    decided([None] * 37, pipe[-1].predict(pipe[:-1].transform(rows)))
