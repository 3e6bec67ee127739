"""The model and prompts of the shipped plan."""

import json
from pathlib import Path

import transformers

PLAN = json.loads((Path(__file__).resolve().parents[1] / "gpu/plans/distilgpt2.json").read_text())
PROMPTS = [request["prompt"] for request in PLAN["requests"]]
_NAMED = {"pretrained_model_name_or_path": PLAN["model"]["repository"], "revision": PLAN["model"]["revision"]}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
TOKENIZER = transformers.AutoTokenizer.from_pretrained(**_NAMED, padding_side="left")
TOKENIZER.pad_token = TOKENIZER.eos_token


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(**_NAMED)


def encoded(prompts):
    return TOKENIZER(prompts, return_tensors="pt", padding=True)
