"""A team's model, prompt, config and index in one tracker: how a job logs them, and how they drift.

`fetch` follows a name with the tracker's own client and no TraceBench. It is the truth that audits are held to.
"""

from contextlib import contextmanager
from pathlib import Path

import numpy

PARTS = ("model", "prompt", "config", "index")
FILES = {"model": "model.skops", "prompt": "prompt.txt", "config": "config.json", "index": "vectors.faiss"}


def version_bytes(part, version):
    if part == "model":
        import skops.io
        from sklearn.linear_model import LogisticRegression

        return skops.io.dumps(LogisticRegression(C=version + 1).fit([[0], [1]], [0, 1]))
    if part == "index":
        return numpy.full(4096, version, numpy.float32).tobytes()
    return (
        f"Answer in style {version}: {{{{question}}}}" if part == "prompt" else f'{{"top_k": {version}}}'
    ).encode()


class World:
    """Serving files are overwritten in place by each new version."""

    def __init__(self):
        Path("serving").mkdir()
        self.versions = dict.fromkeys(PARTS, 0)
        self.originals = {part: version_bytes(part, 0) for part in PARTS}
        for part in PARTS:
            self.path(part).write_bytes(self.originals[part])

    def path(self, part):
        return Path("serving", FILES[part])

    def release(self, part, version):
        self.versions[part] = version
        self.path(part).write_bytes(version_bytes(part, version))

    def name_of(self, part):
        return {f"{part}_path": str(self.path(part))}

    def still_gives_the_original(self, part):
        return self.path(part).read_bytes() == self.originals[part]


class MlflowWorld(World):
    """The model and the prompt are in the registry, behind aliases."""

    tracker = "MLflow"

    def __init__(self):
        import mlflow

        super().__init__()
        self.mlflow, self.client, self.live = mlflow, mlflow.MlflowClient(), {}
        self._register("model")
        self._register("prompt")
        with mlflow.start_run(run_name="shared artifacts") as shared:
            mlflow.log_artifacts("serving")
        self._shared = shared.info.run_id

    def _register(self, part):
        import skops.io

        mlflow, client, old = self.mlflow, self.client, self.live.get(part)
        if part == "model":
            with mlflow.start_run(run_name="training"):
                model = skops.io.load(self.path(part))
                logged = mlflow.sklearn.log_model(model, name="model", pip_requirements=["scikit-learn"])
            self.live[part] = mlflow.register_model(logged.model_uri, "support").version
            client.set_registered_model_alias("support", "champion", self.live[part])
        else:
            self.live[part] = mlflow.genai.register_prompt("reply", self.path(part).read_text()).version
            mlflow.genai.set_prompt_alias("reply", "production", self.live[part])
        if old and part == "model":
            client.delete_model_version("support", old)
        elif old:
            client.delete_prompt_version("reply", old)

    def release(self, part, version):
        super().release(part, version)
        if part in ("model", "prompt"):
            self._register(part)

    def name_of(self, part):
        names = {
            "model": {"model_uri": "models:/support@champion"},
            "prompt": {"prompt_uri": "prompts:/reply@production"},
        }
        return names.get(part) or super().name_of(part)

    def still_gives_the_original(self, part):
        if part == "model":
            return self.mlflow.sklearn.load_model("models:/support@champion").C == 1
        if part == "prompt":
            prompt = self.mlflow.genai.load_prompt("prompts:/reply@production", cache_ttl_seconds=0)
            return prompt.template.encode() == self.originals[part]
        return super().still_gives_the_original(part)

    def holds_the_original(self, part):
        uri = f"runs:/{self._shared}/{FILES[part]}"
        return Path(self.mlflow.artifacts.download_artifacts(uri)).read_bytes() == self.originals[part]

    @contextmanager
    def run(self, values, with_artifacts, table):
        """Yields what names the run. MLflow has no content addressing, so one run holds the files for all."""
        shared = {f"{part}_uri": f"runs:/{self._shared}/{FILES[part]}" for part in PARTS if with_artifacts}
        with self.mlflow.start_run() as run:
            self.mlflow.log_params({**values, **shared})
            if table:
                self.mlflow.log_table(
                    {"request": [row[0] for row in table], "output": [row[1] for row in table]}, "t.json"
                )
            yield run.info.run_id


class WandbWorld(World):
    """Offline there is no registry to move an alias in, so every name is a serving file's."""

    tracker = "W&B"

    def holds_the_original(self, part):
        staged = Path("artifacts/staging").iterdir()
        return any(file.read_bytes() == self.originals[part] for file in staged)

    @contextmanager
    def run(self, values, with_artifacts, table):
        import wandb

        # W&B saves the requirements unasked. No policy asks for them.
        with wandb.init(config=values, settings=wandb.Settings(x_save_requirements=False)) as run:
            for part in PARTS if with_artifacts else ():
                run.log_artifact(self.path(part), part, type=part)
            if table:
                run.log({"decisions": wandb.Table(["request", "output"], table)})
            yield str(Path(run.dir).parent)
        wandb.teardown()
