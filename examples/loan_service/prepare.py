"""Makes what the loan service needs: a model, and a database of made-up customers."""

import os
import sqlite3

import numpy as np
import pandas as pd
import xgboost


def customers(count, seed):
    draw = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"customer-{number:04}" for number in range(count)],
            "income": draw.integers(15, 120, count) * 1000.0,
            "debts": draw.integers(0, 60, count) * 1000.0,
            "late_payments": draw.integers(0, 5, count),
        }
    )


def prepare():
    past = customers(500, seed=1).drop(columns="id").assign(amount=np.linspace(1000, 40000, 500))
    defaulted = (past.debts + past.amount) / past.income + past.late_payments / 4 > 1.5
    xgboost.XGBClassifier(n_estimators=40, max_depth=3).fit(past, defaulted).save_model("model.ubj")
    with sqlite3.connect(os.environ.get("LOANS_DB", "loans.db")) as database:
        customers(100, seed=2).to_sql("customers", database, index=False, if_exists="replace")
        database.execute("create table if not exists offers (customer text, amount real)")


if __name__ == "__main__":
    prepare()
