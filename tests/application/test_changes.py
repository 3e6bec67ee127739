"""State that changes after start-up is recorded as far as a decision reads it, or is a gap that names it."""

import random
import textwrap

import pytest

from tests.support.cli import shares

PEOPLE = {"PEOPLE": "ann-81 bob-82 ann-81 bob-82 ann-81"}
KEPT = """
    import collections, dataclasses, itertools, logging, os, re, sys, threading, tracebench
    from collections import Counter, defaultdict, deque
    import tallies

    ATTEMPTS, NOTES, SEEN = Counter(), defaultdict(lambda: deque(maxlen=2)), set()
    BIG = {f"k{number}": {"uses": 0} for number in range(2000)}
    LOG, BY_NAME, LOGGED, TICKETS = [], {}, {}, itertools.count(5)
    pattern, STATE = None, {"names": {}}
    finished = threading.Event()

    @dataclasses.dataclass
    class Account:
        owner: str
        uses: int = 0

        def use(self):
            self.uses += 1
            return self.owner, self.uses

    class Ledger:
        per_class = Counter()

        def __init__(self):
            self.accounts, self.history = {}, []

        def charge(self, owner):
            self.history.append(owner)
            self.per_class[owner] += 1
            return self.accounts.setdefault(owner, Account(owner)).use(), self.per_class[owner]

    def numbering():
        last = 0

        def following():
            nonlocal last
            last += 1
            return last

        return following

    def repeats(name, earlier={}):
        earlier[name] = earlier.get(name, 0) + 1
        return earlier[name]

    class Bureau:
        @tracebench.step
        def get(self, who):
            return who

    WORDS = [each * 3 for each in os.environ.get("NO_SUCH_VARIABLE", "x y").split()]

    def use(key):
        row = BIG[key]
        row["uses"] += 1
        return row["uses"]

    ledger, number = Ledger(), numbering()

    @tracebench.decision(subject="who")
    def decide(who, product):
        global pattern
        if pattern is None:
            pattern = re.compile("n+")
        ATTEMPTS[who] += 1
        NOTES[who].append(f"{who} came {ATTEMPTS[who]} times")
        is_new = (key := f"{who.upper()}!") not in SEEN
        SEEN.add(key)
        LOG.append(who)
        BY_NAME[who[::-1]] = BY_NAME.get(who[::-1], 0) + 1
        LOGGED[who] = 1
        finished.set()
        sys.warnoptions.clear()
        STATE["names"][who] = STATE.get("names").get(who, "") + who
        logging.debug("%d people", len(LOGGED))
        counts = number(), repeats(who), use(product), next(TICKETS), tallies.bump(who)
        return list(NOTES[who]), is_new, ledger.charge(who), counts, pattern.findall(who), STATE.get("names")[who], sys.maxsize, WORDS[0]

    def main():
        class_of_one, visits = tallies.Desk(), {}

        @tracebench.decision(subject="who")
        def visit(who):
            visits[who] = [*visits.get(who, []), who]
            return visits[who]

        for who in os.environ["PEOPLE"].split():
            decide(who, "k7"), class_of_one.serve(who), visit(who)

    main()
"""
TALLIES = """
    import collections, tracebench

    COUNTS = {}

    def bump(name):
        COUNTS[name] = COUNTS.get(name, 0) + 1
        return COUNTS[name]

    class Desk:
        def __init__(self):
            self.served, self.log = collections.Counter(), []

        @tracebench.decision(subject="who")
        def serve(self, who):
            self.served[who] += 1
            self.log.append(who)
            return self.served[who]
"""


def test_tables_counters_and_logs_replay_alone_and_hold_no_one_else(ran):
    job = ran(KEPT, environment=PEOPLE, tallies=TALLIES)
    assert job.audit()["gaps"] == []
    assert job.answers()[12][3] == [5, 3, 5, 9, 3]
    job.cli.json("erase", "--subject", "ann-81")
    assert not any(map(job.holds, ("ann-81", "ANN-81", "18-nna")))
    assert job.replayed()["counts"] == {"exact": 6}


HEAD = "import asyncio, os, queue, sqlite3, threading, requests, tracebench\n"
LOST = {
    "HISTORY": ("HISTORY = []", "HISTORY.append(who); return len(HISTORY)"),
    "BY_INITIALS": (
        "BY_INITIALS = {}",
        "BY_INITIALS[who[:2]] = who; return who[1:3] in BY_INITIALS",
    ),
    "BUYERS": ("BUYERS = {}", "found = BUYERS.get(product); BUYERS[product] = who; return found is None"),
    "previous": ("previous = ''", "global previous; found, previous = previous, who; return len(found)"),
    "numbers": ("numbers = (each for each in range(9))", "return next(numbers)"),
    "waiting": ("waiting = queue.Queue()", "waiting.put(who); return waiting.qsize()"),
    "LARGE": ("LARGE = dict.fromkeys(range(900), 1)", "LARGE[len(who)] += 1; return sum(LARGE.values())"),
    "ALIASED": (
        "ALIASED = [str(each * 77) for each in range(2, 5)]\nadd = ALIASED.append",
        "found = len(ALIASED); add(who); return found",
    ),
    "RATE": (
        "RATE = 1\n@tracebench.step\ndef refresh():\n    global RATE\n    RATE += 1",
        "refresh(); return RATE",
    ),
    "enrich": (
        "@tracebench.step\ndef enrich(form):\n    form['score'] = 7",
        "form = {}; enrich(form); return form",
    ),
    "fetchall": (
        "def load():\n    return sqlite3.connect(':memory:').execute('select 7 || 81, 5').fetchall()\nROWS = dict(load())",
        "return len(ROWS)",
    ),
    "uuid4()": ("import uuid\nBATCH = uuid.uuid4().hex", "return BATCH"),
    "listdir()": ("WAITING = {'names': os.listdir('..')}", "return WAITING['names']"),
    "get()": (
        "def download():\n    with requests.Session() as web:\n        return web.get(os.environ['PROVIDER']).text\n"
        "PAGE = [download()]",
        "return len(PAGE)",
    ),
}


def _module(start_up, body):
    return f"{HEAD}{start_up}\n@tracebench.decision(subject='who')\ndef decide(who, product):\n    {body}\n"


def _run_all(ran, modules):
    main = f"""
        import os, {", ".join(modules)}
        for who in os.environ["PEOPLE"].split()[:3]:
            for module in [{", ".join(modules)}]:
                module.decide(who, "tea")
    """
    return ran(main, environment=PEOPLE, **modules)


def test_state_that_cannot_be_recorded_is_a_gap_with_its_name_file_and_line(ran, provider):
    modules = {f"case{number:02}": _module(*case) for number, case in enumerate(LOST.values())}
    job = _run_all(ran, modules)
    gaps = job.audit()["gaps"]
    for name, (module, source) in zip(LOST, modules.items(), strict=True):
        [gap] = [each for each in gaps if each["file"] == f"{module}.py"]
        assert name in gap["what"] and name.strip("()") in source.splitlines()[gap["line"] - 1]
    assert job.replayed()["counts"].keys() == {"exact", "not_replayable"}
    job.cli.json("erase", "--subject", "ann-81")
    assert not job.holds("ann-81")


SET_FOR_EACH = [
    ("form = {}", "global form; form = {'remark': text}", "form['remark']"),
    ("form = {}", "form['remark'] = text", "form['remark']"),
    ("remark = ''", "global remark; remark = text", "remark"),
    ("form = None", "global form; form = types.SimpleNamespace(remark=text)", "form.remark"),
    ("form = {'remark': ''}", "form.update(remark=text)", "form['remark']"),
    ("form = {'remark': ''}", "for key in form: form[key] = text", "form['remark']"),
    ("page = types.SimpleNamespace(form={})", "page.form = {'remark': text}", "page.form['remark']"),
]


def test_a_text_that_a_handler_sets_before_the_first_decision_is_a_gap(ran):
    modules = {
        f"case{number}": _module(f"import types\n{start_up}", f"return {read}")
        + f"def handle(text):\n    {write}\n    decide('ann-81', 'tea')\n"
        for number, (start_up, write, read) in enumerate(SET_FOR_EACH)
    }
    main = "".join(f"import os, {name}\n{name}.handle(os.environ['PEOPLE'][::-1])\n" for name in modules)
    gaps = ran(main, environment=PEOPLE, **modules).audit()["gaps"]
    assert sorted(each["file"] for each in gaps if "remark" in each["what"]) == [
        f"{name}.py" for name in modules
    ]


def test_a_key_is_followed_into_a_function_that_runs_in_a_thread(ran):
    job = ran("""
        import asyncio, concurrent.futures, tracebench

        SPENT, POOL = {}, concurrent.futures.ThreadPoolExecutor(1)

        def spend(amount, card):
            SPENT[card] = SPENT.get(card, 0) + amount
            return SPENT[card]

        @tracebench.decision(subject="card")
        async def authorise(card):
            return [
                POOL.submit(spend, 1, card).result(),
                await asyncio.to_thread(spend, 2, card=f"{card} abroad"),
                await asyncio.get_running_loop().run_in_executor(POOL, spend, 3, card.upper()),
            ]

        for each in "aba":
            asyncio.run(authorise(each))
    """)
    assert job.audit()["gaps"] == [] and job.assert_exact(3)


def test_the_fix_that_a_gap_names_works(ran):
    start_ups, bodies = zip(*list(LOST.values())[:9], strict=True)
    steps = [f"@tracebench.step\ndef ask{at}(who, product):\n    {body}" for at, body in enumerate(bodies)]
    asking = ", ".join(f"ask{at}(who, product)" for at in range(len(steps)))
    job = _run_all(ran, {"fixed": _module("\n".join([*start_ups, *steps]), f"return {asking}")})
    assert job.audit()["gaps"] == [] and job.assert_exact(3)


def test_decisions_that_overlap_have_a_gap_only_if_they_share_a_key(ran):
    job = ran("""
        import asyncio, collections, types, tracebench

        state = types.SimpleNamespace(ATTEMPTS=collections.Counter(), requests=0)

        @tracebench.decision(subject="card")
        async def authorise(card):
            await asyncio.sleep(0)
            state.ATTEMPTS[card] += 1
            state.requests += 1
            return state.ATTEMPTS[card]

        async def main():
            await asyncio.gather(*map(authorise, "aab"))
            await authorise("a")

        asyncio.run(main())
    """)
    [gap] = job.audit()["gaps"]
    assert "ATTEMPTS" in gap["what"] and job.replayed()["counts"] == {"exact": 2, "not_replayable": 2}


def test_any_program_on_a_table_replays_exact_or_has_a_gap(ran):
    chance = random.Random(25)
    tables = ("{}", "collections.Counter()", "collections.defaultdict(int)", "collections.OrderedDict()")
    keys = ("who", "product", "(who, product)", "'total'", "who[0]", "who.upper()")
    lines = (
        "T[{}] = T.get({}, 0) + 1",
        "out.append(T.get({}))",
        "out.append({} in T)",
        "out.append(T.pop({}, 0))",
        "out.append(T.setdefault({}, len(out)))",
        "out.append(add({}))",
        "out.append(len(T))",
    )
    modules = {}
    for number in range(7):
        body = [
            each.format(*chance.choices(keys, k=2))
            for each in chance.choices(lines, [4, 3, 2, 1, 2, 3, 1], k=3)
        ]
        start_up = f"import collections\nT = {chance.choice(tables)}\n" + textwrap.dedent("""
            def add(key):
                T[key] = T.get(key, 1) * 2
                return T[key]
        """)
        modules[f"case{number:02}"] = _module(start_up, "; ".join(["out = []", *body, "return out"]))
    job = _run_all(ran, modules)
    counts = job.replayed()["counts"]
    assert counts.keys() <= {"exact", "not_replayable"} and counts["exact"] > 10
    assert shares(job.audit())[0] == pytest.approx(100 * counts["exact"] / 21, abs=0.01)
