"""Makes two ordinary MLflow runs, with nothing of TraceBench in them, and prints their ids."""

import os

import mlflow
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")  # Else a traced model call fetches a list of prices.

ANSWERS = {"refund": "Refunds take five working days.", "password": "Reset it from the sign-in page."}


class SupportBot(mlflow.pyfunc.PythonModel):
    """Stands in for a language model, so that the example needs no network."""

    def predict(self, context, model_input: list[str], params=None) -> list[str]:
        return [next(text for word, text in ANSWERS.items() if word in each) for each in model_input]


def train_classifier():
    mlflow.sklearn.autolog(silent=True)
    features, labels = load_breast_cancer(return_X_y=True, as_frame=True)
    with mlflow.start_run(run_name="tumour-classifier") as run:
        make_pipeline(StandardScaler(), LogisticRegression(random_state=7)).fit(features, labels)
    mlflow.sklearn.autolog(disable=True)
    return run.info.run_id


def answer_questions():
    client = mlflow.MlflowClient()
    for _ in range(2):
        with mlflow.start_run(run_name="release-bot"):
            logged = mlflow.pyfunc.log_model(
                name="bot",
                python_model=SupportBot(),
                registered_model_name="support-bot",
                pip_requirements=[f"mlflow=={mlflow.__version__}"],
            )
    client.set_registered_model_alias("support-bot", "champion", logged.registered_model_version)
    mlflow.genai.register_prompt("support", "Answer in one sentence: {{question}}")

    with mlflow.start_run(run_name="support-chat") as run:
        model_uri = "models:/support-bot@champion"
        mlflow.log_params({"model_uri": model_uri, "temperature": 0.2})
        bot = mlflow.pyfunc.load_model(model_uri)

        @mlflow.trace(span_type="LLM")
        def answer(question):
            prompt = mlflow.genai.load_prompt("prompts:/support/1")
            return bot.unwrap_python_model().predict(None, [prompt.format(question=question)])[0]

        for question in ("Where is my refund?", "I lost my password.", "Can I get a refund?"):
            answer(question)
        mlflow.flush_trace_async_logging()
    return run.info.run_id


if __name__ == "__main__":
    mlflow.set_experiment("demo")
    print(train_classifier(), answer_questions())
