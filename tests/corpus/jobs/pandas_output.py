"""A global setting of scikit-learn's lets a step pick columns by name. The model is trained in the job."""

# tracker: wandb

import sklearn
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from office import applicants, decided, fitted, run

sklearn.set_config(transform_output="pandas")
by_name = make_column_transformer(("passthrough", ["passthrough__income"]))
with run():
    model, rows = fitted(LogisticRegression(), by_name), applicants().sample(frac=1, random_state=0)
    cross_val_score(model, rows, rows.income > 50, cv=2)
    decided(rows.id, model.predict_proba(rows))
