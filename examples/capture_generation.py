"""Samples text from a language model under `capture`, and prints the run's id. The model is not kept."""

import mlflow
import torch
import transformers

import tracebench_torch

NAME, REVISION = "distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa"


def from_the_hub():
    from huggingface_hub import model_info

    model_info(NAME, revision=REVISION, timeout=5)  # Loading would retry for minutes.
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, revision=REVISION)
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, revision=REVISION), tokenizer


def built_here():
    print("# The model hub cannot be reached, so this is a small model with random weights.")
    tokenizer = transformers.ByT5Tokenizer()
    special = {"bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=64, n_layer=2, n_head=2, **special)
    return transformers.GPT2LMHeadModel(config).eval(), tokenizer


try:
    model, tokenizer = from_the_hub()
except Exception:
    model, tokenizer = built_here()
tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
prompts = tokenizer(["The loan was declined because", "Dear customer,"], return_tensors="pt", padding=True)

mlflow.set_experiment("demo")
with mlflow.start_run(run_name="letter-writer") as run, tracebench_torch.capture(model, tokenizer):
    torch.manual_seed(7)
    model.generate(**prompts, do_sample=True, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id)

print(run.info.run_id)
