"""MLflow's way for a classical model: autolog, the registry with an alias, and a table of predictions."""

import mlflow
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

mlflow.sklearn.autolog(registered_model_name="screening")
data = load_breast_cancer(as_frame=True).frame
train, cases = data[16:], data[:16]
with mlflow.start_run() as run:
    LogisticRegression(random_state=0, solver="liblinear").fit(train.drop(columns="target"), train["target"])
    mlflow.MlflowClient().set_registered_model_alias("screening", "champion", 1)
    inputs = cases.drop(columns="target")
    outputs = mlflow.pyfunc.load_model("models:/screening@champion").predict(inputs)
    mlflow.log_table({"inputs": inputs.to_dict("records"), "outputs": outputs.tolist()}, "predictions.json")
print(run.info.run_id)
