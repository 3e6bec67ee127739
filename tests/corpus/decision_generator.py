"""Writes jobs of whole decisions that combine sources of outside state, in varied shapes. They use no tracker."""

import random
import re
import sys
from textwrap import indent
from typing import NamedTuple

from tests.corpus.sources import BY_PROMISE, SOURCES, Promise

_DECISION = "@tracebench.decision(subject='who')"
# A decision function, and the script's call of it. `{body}` fills the dict `answer`.
SHAPES = {
    "plain": ("{decision}\ndef {name}(who, amount):\n{body}\n    return answer", "{name}(who, amount)"),
    "async": (
        "{decision}\nasync def {name}(who, amount):\n    await asyncio.sleep(0)\n{body}\n    return answer",
        "asyncio.run({name}(who, amount))",
    ),
    "generator": (
        "{decision}\ndef {name}(who, amount):\n    yield who\n{body}\n    yield answer",
        "list({name}(who, amount))[1]",
    ),
    "method": (
        "class Desk_{name}:\n    {decision}\n    def decide(self, who, amount):\n{deeper_body}\n        return answer\n"
        "{name} = Desk_{name}()",
        "{name}.decide(who, amount=amount)",
    ),
}
# How a decision reaches a source that has a function of its own.
CALLS = {
    "function": "read_{name}(who, amount)",
    "module": "helpers.read_{name}(who, amount)",
    "pool": "POOL.submit(read_{name}, who, amount).result()",
}
PLACES = ("inline", *CALLS)
_POOL = "POOL = concurrent.futures.ThreadPoolExecutor(2)"
_SUBMODULES = ("concurrent.futures", "logging.handlers", "urllib.request", "cachetools.func")
_OTHER_MODULES = {"tracebench", "helpers", "cachetools", "httpx", "requests"}
_LOOP = """for turn, who in enumerate(os.environ['PEOPLE'].split()):
    amount = 10 + turn"""
# How many jobs of one round test each promise.
_JOBS = {Promise.EXACT: 5, Promise.NOTICED: 6, Promise.TRIED: 2}
ROUND = sum(_JOBS.values())
"""Seeds 0 to ROUND - 1 cover every source, and so does each later round of seeds."""


class Rule(NamedTuple):
    """A decision function: its shape, and the place of each of its sources."""

    shape: str
    places: dict[str, str]


class DecisionJob(NamedTuple):
    promise: Promise
    """The weakest promise among its sources."""
    rules: list[Rule]
    proves: bool = False
    """Whether it runs with the default proof, or with the proof off."""

    @property
    def people(self):
        """People come back, so that caches are hit. A job that proves makes more decisions than its sample holds."""
        return ["ann-81", "bob-82", "ann-81", "cyd-83"] * (7 // len(self.rules) + 1 if self.proves else 1)

    def modules(self):
        """Return the source of `main` and of `helpers`. The script prints each answer as a line of JSON."""
        parts, functions, loop, calls = {"main": [], "helpers": []}, [], [], []
        for number, rule in enumerate(self.rules):
            lines = ["answer = {}"]
            for name, place in rule.places.items():
                source, module = SOURCES[name], "helpers" if place == "module" else "main"
                parts[module] += [source.set_up, _POOL if place == "pool" else ""]
                loop.append(source.each_person)
                *statements, value = source.body.splitlines()
                if place != "inline":
                    body = _block([*statements, f"return {value}"])
                    parts[module].append(f"def read_{name}(who, amount):\n{body}")
                    statements, value = [], CALLS[place].format(name=name)
                lines += [*statements, f"answer[{name!r}] = {value}"]
            function, call = (
                each.format(
                    decision=_DECISION,
                    name=f"rule_{number}",
                    body=_block(lines),
                    deeper_body=_block([_block(lines)]),
                )
                for each in SHAPES[rule.shape]
            )
            functions.append(function)
            calls.append(f"print(json.dumps({call}))")
        parts["main"] += [*functions, f"{_LOOP}\n{_block([*loop, *calls])}"]
        return {module: _with_imports(each) for module, each in parts.items()}


def _block(lines):
    return indent("\n".join(filter(None, lines)), "    ")


def _with_imports(parts):
    text = "\n\n".join(dict.fromkeys(filter(None, parts)))
    named = set(re.findall(r"(?<![\w.'/])(\w+)\.[A-Za-z]", text)) & (sys.stdlib_module_names | _OTHER_MODULES)
    imports = [*sorted(named), *(each for each in _SUBMODULES if each in text)]
    return "".join(f"import {each}\n" for each in imports) + f"\n{text}\n"


def _places_of(source):
    return [each for each in PLACES if each != "module" or not (source.set_up and source.each_person)]


def decision_job(seed):
    """A rule has at most one source that may be a gap, since that gap would hide a second source that went unnoticed."""
    round_number, position = divmod(seed, ROUND)
    promise, share = [(each, share) for each, jobs in _JOBS.items() for share in range(jobs)][position]
    names, exact, draw = list(BY_PROMISE[promise]), list(BY_PROMISE[Promise.EXACT]), random.Random(seed)
    random.Random(round_number).shuffle(names)
    names, rules = names[share :: _JOBS[promise]], []
    while names:
        size = draw.randint(1, 4)
        if promise is Promise.EXACT:
            chosen, names = names[:size], names[size:]
        else:
            chosen = draw.sample([names.pop(), *draw.sample(exact, size - 1)], size)
        rules.append(
            Rule(draw.choice(list(SHAPES)), {name: draw.choice(_places_of(SOURCES[name])) for name in chosen})
        )
    is_proving_turn = share == round_number % _JOBS[promise] and (
        promise is Promise.EXACT or round_number > 0
    )
    return DecisionJob(promise, rules, promise is Promise.TRIED or is_proving_turn)
