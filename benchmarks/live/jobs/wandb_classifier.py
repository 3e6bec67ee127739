"""W&B's way for a classical model: the config, a model artifact, and a table of predictions."""

from pathlib import Path

import skops.io
import wandb
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

data = load_breast_cancer(as_frame=True).frame
train, inputs = data[16:], data[:16].drop(columns="target")
model = LogisticRegression(random_state=0, solver="liblinear")
with wandb.init(config=model.get_params()) as run:
    skops.io.dump(model.fit(train.drop(columns="target"), train["target"]), "model.skops")
    run.log_model("model.skops", "screening", aliases=["champion"])
    rows = zip(inputs.to_dict("records"), model.predict(inputs).tolist(), strict=True)
    run.log({"predictions": wandb.Table(["inputs", "outputs"], list(map(list, rows)))})
print(Path(run.dir).parent)
