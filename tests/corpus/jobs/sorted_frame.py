"""A pyfunc returns its frame sorted. The ids are categories, so every row's dtype lists everyone."""

# opaque: yes
# warm: yes

import mlflow

from office import applicants, decided, loaded_pyfunc, run


class Policy(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return model_input.assign(approved=model_input.income > 50).sort_values("income")[["approved"]]


model, rows = loaded_pyfunc(Policy()), applicants()
with run():
    decided(rows.id, model.predict(rows.astype({"id": "category"})).sort_index())
