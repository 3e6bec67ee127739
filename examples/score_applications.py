"""Plain MLflow: loads a model by alias, predicts, and exits. Run it with TRACEBENCH_AUTOLOG=1."""

import mlflow
import pandas as pd

model = mlflow.pyfunc.load_model("models:/credit@champion")
print(model.predict(pd.DataFrame({"income": [52.0, 31.0, 78.0], "debt": [9.0, 24.0, 12.5]})))
