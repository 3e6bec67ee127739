"""A pyfunc agent pays, and carries on if it cannot."""

# warm: yes

import contextlib

import mlflow

from office import WORLD, applicants, decided, loaded_pyfunc, run

PAYMENTS = str(WORLD / "payments")


class Policy(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        with contextlib.suppress(OSError), open(PAYMENTS, "a") as payments:
            payments.write("paid\n")
        return ["paid"] * len(model_input)


model, rows = loaded_pyfunc(Policy()), applicants()
with run():
    decided(rows.id, model.predict(rows))
