"""Work out which Python packages can load a model."""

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
_BY_SUFFIX = {
    (".pt", ".pth", "pytorch_model.bin"): _BY_NAME["pytorch"],
    (".safetensors",): ("safetensors", "torch", "pytorch", "transformers", "jax", "mlx"),
    (".skops",): _BY_NAME["sklearn"],
    (".keras",): _BY_NAME["keras"],
}
_IN_PICKLE = re.compile(rf"({'|'.join(_BY_NAME)})\.[a-z_]".encode())


def packages_for_flavors(names: Iterable[str]) -> tuple[str, ...]:
    """Return the packages for the first known name among these modules or MLflow flavors."""
    return next((_BY_NAME[name] for name in names if name in _BY_NAME), ())


def packages_for_files(sizes: Mapping[str, int], read: Callable[[str, int], bytes]) -> tuple[str, ...]:
    """Infer the packages from the files' suffixes, or from the first class in a small pickle."""
    for suffixes, packages in _BY_SUFFIX.items():
        if any(key.endswith(suffixes) for key in sizes):
            return packages
    pickles = [key for key, size in sizes.items() if key.endswith(PICKLES) and size <= _PICKLE_LIMIT]
    with suppress(TraceBenchError, FileNotFoundError):
        if pickles and (module := _IN_PICKLE.search(read(pickles[0], _PICKLE_LIMIT), 0, 100)):
            return _BY_NAME[module[1].decode()]
    return ()
