"""TraceBench's integration with Weights & Biases. Core finds it through its entry points."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tracebench_wandb.autolog.callback import TraceBenchCallback

__all__ = ["TraceBenchCallback"]


def __getattr__(name: str) -> object:
    """Import the callback lazily. Every command loads this package, and the callback needs torch."""
    if name != "TraceBenchCallback":
        raise AttributeError(f"module 'tracebench_wandb' has no attribute '{name}'")
    from tracebench.errors import import_extra

    for library, extra in (("wandb", "wandb"), ("torch", "torch"), ("transformers", "torch")):
        import_extra(library, extra, name)
    from tracebench_wandb.autolog.callback import TraceBenchCallback

    return TraceBenchCallback
