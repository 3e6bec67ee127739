"""Fine-tunes a small sentiment model with the callback. Run it with WANDB_MODE=offline to need no account."""

import wandb
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from tracebench_wandb import TraceBenchCallback

BASE = "sentence-transformers/all-MiniLM-L6-v2"
GOOD, BAD = ["prompt", "friendly", "flawless", "fair"], ["late", "rude", "broken", "costly"]

tokenizer = AutoTokenizer.from_pretrained(BASE)
model = AutoModelForSequenceClassification.from_pretrained(BASE, id2label={0: "negative", 1: "positive"})


def reviews(*things):
    return [
        {**tokenizer(f"The {thing} was {word}."), "labels": int(word in GOOD)}
        for thing in things
        for word in GOOD + BAD
    ]


trainer = Trainer(
    model,
    TrainingArguments("build/sentiment", learning_rate=1e-4, seed=7, save_strategy="no", report_to="wandb"),
    train_dataset=reviews("delivery", "service", "repair"),
    eval_dataset=reviews("refund"),
    processing_class=tokenizer,
    callbacks=[TraceBenchCallback()],
)
trainer.train()
trainer.evaluate()
wandb.finish()
