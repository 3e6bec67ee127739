"""MLflow's way for a language model: a logged model, the prompt registry, params and tracing."""

from importlib.metadata import version

import mlflow
import transformers

QUESTIONS = ["Where is my order?", "How do I return it?", "Is it in stock?", "Can I pay later?"]
SETTINGS = {"do_sample": True, "temperature": 0.8, "max_new_tokens": 8}

with mlflow.start_run():
    pipeline = transformers.pipeline("text-generation", "distilbert/distilgpt2")
    pinned = [f"{name}=={version(name)}" for name in ("torch", "transformers")]
    logged = mlflow.transformers.log_model(
        pipeline, name="assistant", registered_model_name="assistant", pip_requirements=pinned
    )
mlflow.MlflowClient().set_registered_model_alias("assistant", "champion", 1)
mlflow.genai.register_prompt("reply", "Customer: {{question}}\nAgent:")
mlflow.genai.set_prompt_alias("reply", "production", 1)

with mlflow.start_run() as run:
    mlflow.set_active_model(model_id=logged.model_id)
    mlflow.log_params({**SETTINGS, "seed": 7})
    transformers.set_seed(7)
    generate = mlflow.trace(pipeline.__call__, span_type="LLM")

    @mlflow.trace
    def answer(question):
        prompt = mlflow.genai.load_prompt("prompts:/reply@production")
        return generate(prompt.format(question=question), **SETTINGS)[0]["generated_text"]

    for question in QUESTIONS:
        answer(question)
print(run.info.run_id)
