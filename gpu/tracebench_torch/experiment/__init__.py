"""The engine of the batch experiment."""

from tracebench.errors import import_extra

import_extra("transformers", "torch", "gpu-run")
