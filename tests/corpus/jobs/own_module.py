"""A pipeline calls the user's own modules, one of which has a number that the job changes."""

# warm: yes

import mlflow
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import FunctionTransformer

import features
from office import applicants, decided, fitted, logged, run

uri = logged(
    "sklearn",
    sk_model=fitted(LogisticRegression(), FunctionTransformer(features.scaled)),
    serialization_format="cloudpickle",
)
with run():
    pipe = mlflow.sklearn.load_model(uri)
    for start, scale in ((0, 100), (20, 7)):
        features.SCALE, rows = scale, applicants(5, start)
        decided(rows.id, pipe.predict_proba(rows))
