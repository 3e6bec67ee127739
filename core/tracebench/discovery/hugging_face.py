"""List and download a model on the Hugging Face hub. Only `seal` does so; an audit never does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

from tracebench.errors import Unreachable, import_extra
from tracebench.evidence.record import Content

_OTHER_FRAMEWORKS = (".h5", ".msgpack", ".ot", ".tflite", ".onnx", ".mlmodel", ".bin", ".gguf")


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Unreachable(f"cannot download {name} from the Hugging Face hub: {error}") from error


def hub_contents(name: str, revision: str) -> Callable[[], Iterator[Content]]:
    def contents() -> Iterator[Content]:
        hub = import_extra("huggingface_hub", "torch", f"fetching {name} from the hub")
        with _hub_errors(name):
            info = hub.model_info(name, revision=revision, files_metadata=True)

        def fetch(file: str) -> BinaryIO:
            with _hub_errors(name):
                return open(hub.hf_hub_download(name, file, revision=info.sha), "rb")

        has_safetensors = any(file.rfilename.endswith(".safetensors") for file in info.siblings)
        for file in info.siblings:
            if not (has_safetensors and file.rfilename.endswith(_OTHER_FRAMEWORKS)):
                path = f"{name}@{info.sha}/{file.rfilename}"
                yield Content(path, file.size or 0, partial(fetch, file.rfilename))

    return contents
