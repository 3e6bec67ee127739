"""Which package loads a model, and whether a run's requirements name it."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from tracebench.errors import TraceBenchError

PICKLES = (".pkl", ".joblib")
_PICKLE_LIMIT = 1 << 20
_SAME_NAME = "xgboost lightgbm catboost statsmodels prophet pmdarima h2o spacy transformers torch"
_BY_NAME: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in _SAME_NAME.split()},
    "sklearn": ("scikit-learn",),
    "pytorch": ("torch", "pytorch"),
    "spark": ("pyspark",),
    "tensorflow": ("tensorflow", "tf-nightly"),
    "keras": ("keras", "tf-keras", "tensorflow"),
}
_BY_ENDING = {
    (".pt", ".pth", "pytorch_model.bin"): _BY_NAME["pytorch"],
    (".safetensors",): ("safetensors", "torch", "pytorch", "transformers", "jax", "mlx"),
    (".skops",): _BY_NAME["sklearn"],
    (".keras",): _BY_NAME["keras"],
}
_IN_PICKLE = re.compile(rf"({'|'.join(_BY_NAME)})\.[a-z_]".encode())


def packages_for_flavors(names: Iterable[str]) -> tuple[str, ...]:
    """The packages behind the first of these modules or MLflow flavors that we know."""
    return next((_BY_NAME[name] for name in names if name in _BY_NAME), ())


def packages_for_files(sizes: Mapping[str, int], read: Callable[[str, int], bytes]) -> tuple[str, ...]:
    """The packages that load these files, by their endings or by the first class that a small pickle names."""
    for endings, packages in _BY_ENDING.items():
        if any(key.endswith(endings) for key in sizes):
            return packages
    pickle = next(
        (key for key, size in sizes.items() if key.endswith(PICKLES) and size <= _PICKLE_LIMIT), None
    )
    with suppress(TraceBenchError, FileNotFoundError):
        if pickle and (module := _IN_PICKLE.search(read(pickle, _PICKLE_LIMIT), 0, 100)):
            return _BY_NAME[module[1].decode()]
    return ()
