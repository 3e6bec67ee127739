"""The batch experiment's plan, which is fixed before it runs, and the batch schedules derived from it."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tracebench.bench.input_files import read_input
from tracebench.errors import BadInput, Damaged
from tracebench.store import strict_json
from tracebench.store.blobs import Digest, digest_of

SIZE_LIMIT = 16 << 20
PINNED_VARIANT = "variant-00"
Cell = Literal["baseline", "unpinned", "pinned_replay"]


def hash_of(value: object) -> str:
    return digest_of(strict_json.canonical(value))


class ExtensibleModel(BaseModel):
    """A base model that allows extra fields, since the published files have more than we read."""

    model_config = ConfigDict(extra="allow", frozen=True, protected_namespaces=())


class Mode(ExtensibleModel):
    """A decoding mode. Every field but the name is an argument of `generate`."""

    name: str = Field(pattern=r"^[\w -]+$")
    do_sample: bool
    max_new_tokens: PositiveInt
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 50
    top_p: float = Field(1.0, gt=0, le=1)


class Request(ExtensibleModel):
    """One prompt of the plan."""

    request_id: str
    prompt: str = Field(min_length=1)

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.prompt}]

    @property
    def input_sha256(self) -> str:
        return hash_of({"messages": self.messages})


class Model(ExtensibleModel):
    """The model to run, pinned to a hub commit and to the digests of its files."""

    repository: str
    revision: str = Field(pattern="^[0-9a-f]{40}$")
    files_sha256: dict[str, Digest] = Field(min_length=1)


class Runtime(ExtensibleModel):
    """The device, dtype, tokenizer and torch settings that the plan asks for."""

    device: str
    dtype: str
    padding_side: Literal["left", "right"]
    chat_template: str | None = None
    add_generation_prompt: bool = True
    allow_tf32: bool = False
    cudnn_benchmark: bool = False
    deterministic_algorithms: bool = False
    strip_trailing_pad_tokens: bool = True


class Scheduling(ExtensibleModel):
    """The batch sizes, seeds and repetitions from which the schedules are made."""

    batch_sizes: list[PositiveInt] = Field(min_length=1)
    global_seed: int
    pinned_repetitions: int = Field(ge=1, le=10_000)
    variant_count: PositiveInt
    variant_seeds: list[int]


class Schedule(NamedTuple):
    """One pass over all the requests, in one decoding mode and one grouping into batches."""

    mode: Mode
    cell: Cell
    id: str
    repetition: int
    batches: list[list[str]]

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.mode.name, self.cell, self.id, self.repetition


class Plan(ExtensibleModel):
    """The description of a batch experiment, fixed before it is run."""

    format: Literal["tracebench/gpu-plan/v1"] = Field("tracebench/gpu-plan/v1", alias="schema")
    experiment_id: str
    decoding_modes: list[Mode] = Field(min_length=1)
    model: Model
    request_count: PositiveInt
    requests: list[Request]
    runtime: Runtime
    schedule: Scheduling

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not len({each.request_id for each in self.requests}) == len(self.requests) == self.request_count:
            raise ValueError("request_count is not the number of distinct requests")
        if len(self.schedule.variant_seeds) != self.schedule.variant_count:
            raise ValueError("variant_count is not the number of variant_seeds")
        if len({mode.name for mode in self.decoding_modes}) != len(self.decoding_modes):
            raise ValueError("two decoding modes have the same name")
        return self

    def _variant(self, seed: int) -> list[list[str]]:
        """Shuffle the requests, and split them into batches of random sizes."""
        generator, waiting, batches = random.Random(seed), [each.request_id for each in self.requests], []
        generator.shuffle(waiting)
        while waiting:
            size = generator.choice(self.schedule.batch_sizes)
            batches.append(waiting[:size])
            del waiting[:size]
        return batches

    def schedules(self) -> Iterator[Schedule]:
        variants = {
            f"variant-{at:02d}": self._variant(seed) for at, seed in enumerate(self.schedule.variant_seeds)
        }
        for mode in self.decoding_modes:
            yield Schedule(mode, "baseline", "baseline", 0, [[each.request_id] for each in self.requests])
            for repetition, (name, batches) in enumerate(variants.items()):
                yield Schedule(mode, "unpinned", name, repetition, batches)
            for repetition in range(self.schedule.pinned_repetitions):
                yield Schedule(mode, "pinned_replay", PINNED_VARIANT, repetition, variants[PINNED_VARIANT])

    def batch_fingerprint(self, schedule: Schedule, members: list[str]) -> str:
        seed = self.schedule.global_seed
        return hash_of(
            {"mode": schedule.mode.name, "schedule_id": schedule.id, "seed": seed, "batch_members": members}
        )


def plan_hashes(plan: Plan, document: dict[str, Any]) -> dict[str, str]:
    model = {"files_sha256": plan.model.files_sha256}
    return {"plan_sha256": hash_of(document), "model_snapshot_sha256": hash_of(model)}


def load_plan(file: Path, smoke: bool = False) -> tuple[Plan, dict[str, Any]]:
    """Return the plan, and the JSON document from which its hash is computed."""
    _, text = read_input(file, "plan", SIZE_LIMIT)
    try:
        document = strict_json.loads(text, str(file))
        plan = strict_json.validate(Plan, document, str(file))
    except Damaged as error:
        raise BadInput(str(error)) from None
    if not smoke:
        return plan, document
    requests = document["requests"][:4]
    document |= {
        "experiment_id": f"{plan.experiment_id}-smoke",
        "requests": requests,
        "request_count": len(requests),
        "decoding_modes": [{**mode, "max_new_tokens": 4} for mode in document["decoding_modes"]],
    }
    seeds = plan.schedule.variant_seeds[:1]
    document["schedule"] |= {"variant_count": 1, "variant_seeds": seeds, "pinned_repetitions": 1}
    return Plan.model_validate(document), document
