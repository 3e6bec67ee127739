"""A scoring service that knows nothing of TraceBench. It notes each event of its life in `events`."""

import os
import pickle
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI

if uri := os.environ.get("MODEL_URI"):
    import mlflow

    model = mlflow.pyfunc.load_model(uri)
else:
    model = pickle.loads(Path("model.pkl").read_bytes())


def note(event):
    with Path("events").open("a") as events:
        events.write(f"{event}\n")


@asynccontextmanager
async def lifespan(_):
    if "WANDB_MODE" in os.environ:
        import wandb

        wandb.init(project="service")
    note("started")
    yield
    model.predict([[0.5]])
    note("stopped")


app = FastAPI(lifespan=lifespan)


@app.get("/score")
def score(income: float):
    return int(model.predict([[income]])[0])
