"""A real `llama-server` on loopback, over a tiny random model."""

import os
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.servers import free_port, http_status, program, serving

KEY = "dummy-key-of-the-server"
_WIDTH, _INNER, _HEADS = 32, 64, 2


def write_model(file, seed, width=_WIDTH):
    """One block of llama, which writes words of two letters."""
    import gguf
    import numpy

    special = ["<unk>", "<s>", "</s>"]
    raw = [f"<0x{each:02X}>" for each in range(256)]
    words = [f"▁{first}{second}" for first in "bdgklmnp" for second in "aeiou"]
    size, kinds = len(special + raw + words), gguf.TokenType
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(_INNER)
    writer.add_block_count(1)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(special + raw + words)
    writer.add_token_types(
        [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(words)
    )
    random = numpy.random.default_rng(seed)
    shapes = {
        "token_embd": (size, width),
        **{f"blk.0.attn_{each}": (width, width) for each in ("q", "k", "v", "output")},
        **{f"blk.0.ffn_{each}": (_INNER, width) for each in ("gate", "up")},
        "blk.0.ffn_down": (width, _INNER),
        "output": (size, width),
    }
    tensors = {name: random.normal(0, 0.3, shape).astype("float32") for name, shape in shapes.items()}
    tensors["output"][: -len(words)] = 0
    tensors["output"][-len(words) :] *= 2
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        tensors[name] = numpy.ones(width, "float32")
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@contextmanager
def serving_llama(file, *flags, port=None):
    port = port or free_port()
    command = [program("llama-server"), "-m", file, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += [
        "--threads",
        "1",
        "--parallel",
        "1",
        "--cache-ram",
        "0",
        "--embeddings",
        "--pooling",
        "mean",
        *flags,
    ]
    with serving(
        command, lambda: http_status(port, "GET", "/health") == 200, env=os.environ | {"LLAMA_API_KEY": KEY}
    ):
        yield f"http://127.0.0.1:{port}"


class Servers(NamedTuple):
    """Two servers of models that have the same name and shape, and other weights."""

    url: str
    file: Path
    other_url: str
    other_file: Path


@pytest.fixture(scope="session")
def llama_servers(tmp_path_factory):
    file, other = (write_model(tmp_path_factory.mktemp("gguf") / "tiny.gguf", seed) for seed in (0, 1))
    with serving_llama(file) as url, serving_llama(other, "--top-k", "30") as other_url:
        yield Servers(url, file, other_url, other)


@pytest.fixture
def llama(llama_servers, monkeypatch):
    """The OpenAI client reaches the first server, and so does `LLAMA`."""
    for name in ("OPENAI_API_KEY", "TRACEBENCH_SERVER_KEY"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("LLAMA", llama_servers.url)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{llama_servers.url}/v1")
    return llama_servers
