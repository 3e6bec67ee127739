"""Each of joblib's workers loads the model for itself. They were started before the run."""

# warm: yes

from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression

from office import applicants, decided, fitted, logged, run


def score(uri, rows):
    import mlflow

    return mlflow.pyfunc.load_model(uri).predict(rows)


with Parallel(2) as pool:
    pool(delayed(abs)(each) for each in range(2))
    uri = logged("sklearn", sk_model=fitted(LogisticRegression()), serialization_format="cloudpickle")
    with run():
        chunks = [applicants(4, start) for start in (0, 4, 8)]
        for rows, answers in zip(chunks, pool(delayed(score)(uri, rows) for rows in chunks), strict=True):
            decided(rows.id, answers)
