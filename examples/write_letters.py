"""Plain MLflow and transformers: samples from a pipeline inside a run. Run it with TRACEBENCH_AUTOLOG=1."""

import sys

import mlflow
from transformers import pipeline, set_seed

write = pipeline("text-generation", sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2")
with mlflow.start_run(run_name="write-letters") as run:
    set_seed(7)
    for opening in ("Dear customer,", "We regret to tell you that"):
        print(write(opening, max_new_tokens=12)[0]["generated_text"])
print(run.info.run_id)
