"""A loan service: a database lookup, a model, a threshold from a config file, and reason codes.

python prepare.py
TRACEBENCH_AUTOLOG=1 uvicorn service:app
"""

import os
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import pandas as pd
import xgboost
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

import tracebench

CONFIG = tomllib.loads(Path(__file__).with_name("config.toml").read_text())
DATABASE = os.environ.get("LOANS_DB", "loans.db")

model = xgboost.XGBClassifier()
model.load_model("model.ubj")
app = FastAPI()


class Application(BaseModel):
    customer_id: str
    amount: float


def reasons_for(features):
    """The two features that added most to the risk."""
    added = model.get_booster().predict(xgboost.DMatrix(features), pred_contribs=True)[0, :-1]
    return [CONFIG["reasons"][features.columns[at]] for at in added.argsort()[:-3:-1]]


@app.post("/applications")
@tracebench.decision(subject=lambda application: application.customer_id)
def decide(application: Application):
    with closing(sqlite3.connect(DATABASE)) as database, database:
        query = "select income, debts, late_payments from customers where id = ?"
        if (found := database.execute(query, [application.customer_id]).fetchone()) is None:
            raise HTTPException(404, "no such customer")
        features = pd.DataFrame(
            [[*found, application.amount]], columns=["income", "debts", "late_payments", "amount"]
        )
        if model.predict_proba(features)[0, 1] > CONFIG["threshold"]:
            return {"approved": False, "reasons": reasons_for(features)}
        database.execute("insert into offers values (?, ?)", [application.customer_id, application.amount])
        return {"approved": True, "reasons": []}
