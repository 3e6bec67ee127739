"""W&B's way for a language model, short of Weave, which needs a server: the config, a model artifact and a table."""

from pathlib import Path

import transformers
import wandb

import tracebench

QUESTIONS = ["Where is my order?", "How do I return it?", "Is it in stock?", "Can I pay later?"]
SETTINGS = {"do_sample": True, "temperature": 0.8, "max_new_tokens": 8}
PROMPT = "Customer: {question}\nAgent:"

pipeline = transformers.pipeline("text-generation", "distilbert/distilgpt2")


@tracebench.decision  # W&B has no mark for a request. Without autologging this does nothing.
def answer(question):
    return pipeline(PROMPT.format(question=question), **SETTINGS)[0]["generated_text"]


with wandb.init(config={**SETTINGS, "seed": 7, "prompt_template": PROMPT}) as run:
    pipeline.save_pretrained("assistant")
    run.log_model("assistant", "assistant", aliases=["champion"])
    transformers.set_seed(7)
    rows = [[each, answer(each)] for each in QUESTIONS]
    run.log({"answers": wandb.Table(["question", "answer"], rows)})
print(Path(run.dir).parent)
