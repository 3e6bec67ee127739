"""A hit in one of the user's caches is a step, so that each decision replays alone."""

import functools
import pickle
import sys
from pathlib import Path

import cachetools

import tracebench
from tracebench.application.caches import UserCaches

EARLY = """
    import functools, os

    @functools.lru_cache(maxsize=2)
    def early(who):
        from lookups import look
        return look(who)
"""
LOOKUPS = """
    import os, tracebench

    @tracebench.step
    def look(who):
        return f"{who}-is-{os.urandom(4).hex()}"
"""
EVERY_CACHE = """
    import asyncio, functools, os, threading
    from concurrent.futures import ThreadPoolExecutor
    from before import early
    import cachetools, cachetools.func, tracebench
    from lookups import look

    tracebench.autolog()

    def logged(function):
        @functools.wraps(function)
        def inner(*args):
            return function(*args)
        return inner

    @logged
    @functools.cache
    def wrapped(who):
        return [look(who), early(who)]

    @cachetools.cached(cachetools.TTLCache(9, 600), lock=threading.Lock())
    def timed(who):
        return look(who)

    @cachetools.cached({})
    def in_dict(who):
        return look(who)

    @cachetools.func.lru_cache(1)
    def small(who):
        return look(who)

    class Bureau:
        def __init__(self):
            self.cache = cachetools.LRUCache(9)

        @functools.cached_property
        def edition(self):
            return look("edition")

        @functools.lru_cache
        def method(self, who):
            return look(who)

        @classmethod
        @functools.cache
        def shared(cls, who):
            return look(who)

        @cachetools.cachedmethod(lambda self: self.cache)
        def tooled(self, who):
            return look(who)

    bureau, direct = Bureau(), cachetools.TTLCache(9, 600)

    def by_hand(who):
        if who not in direct:
            direct[who] = look(who)
        return direct[who], direct.get("nobody", 0), direct.setdefault((who, 1), look(who))

    @tracebench.decision(subject="who")
    def decide(who):
        caches = wrapped, timed, in_dict, small, bureau.method, Bureau.shared, bureau.tooled, by_hand
        first = [each(who) for each in caches]
        small("other")
        with ThreadPoolExecutor(2) as pool:
            pooled = list(pool.map(early, [who, who]))
        return first, [each(who) for each in caches], pooled, bureau.edition, wrapped(who) is first[0]

    for person in os.environ["PEOPLE"].split():
        decide(person)
    print(tuple(early.cache_info()))
"""


def test_every_kind_of_cache_replays_alone_and_after_an_erasure(ran):
    environment = {"PEOPLE": "ann-81 bob-82 ann-81 bob-82", "TRACEBENCH_AUTOLOG": ""}
    job = ran(EVERY_CACHE, environment=environment, before=EARLY, lookups=LOOKUPS)
    assert job.audit()["gaps"] == [] and job.out == "(8, 2, 2, 2)\n"
    job.assert_exact(4)
    names = [step["name"] for step in job.shown()[2]["steps"]]
    assert names.count("wrapped (cache)") == 1 and "Bureau.tooled (cache)" in names
    job.cli.json("erase", "--subject", "ann-81")
    assert not job.holds("ann-81") and job.replayed()["counts"] == {"exact": 2}


def test_a_cached_model_or_connection_is_state_and_the_model_runs_again(ran):
    job = ran("""
        import functools, os, re, sqlite3, tracebench
        from sklearn.dummy import DummyRegressor

        @tracebench.step
        def fetch():
            return len(os.urandom(4))

        @functools.cache
        def parts():
            return DummyRegressor().fit([[0]], [fetch()]), sqlite3.connect(":memory:")

        letter = functools.cache(lambda: "a")

        @functools.cache
        def pattern():
            return re.compile(letter() + "+")

        @functools.cache
        def squares():
            return {each: each * each for each in range(5000)}

        @functools.cache
        def fetched_pattern():
            return re.compile("a" * fetch())

        @tracebench.decision
        def decide(is_odd):
            model, database = parts()
            found = (fetched_pattern if is_odd else pattern)().findall("baaaa"), letter()
            return model.predict([[0]])[0], database.execute("select 1").fetchone(), found, squares()[70]

        fetched_pattern(), decide(False), decide(False), decide(True)
    """)
    verdict, [gap] = job.replayed(), job.audit()["gaps"]
    assert verdict["counts"] == {"exact": 2, "not_replayable": 1} and verdict["steps"]["rerun"] == 2
    assert (gap["what"], gap["line"]) == ("the Pattern in the cache fetched_pattern", 30)
    assert len(str(job.shown()[1]["steps"])) < 5000


@functools.lru_cache(maxsize=2)
def halved(number):
    """Halve a number."""
    return 1 / (2 / number)


def test_a_watched_cache_is_the_cache_that_it_was():
    raw, library = halved, cachetools.LRUCache(1)
    UserCaches.current().watch(sys.modules[__name__])
    assert halved is not raw and isinstance(halved, type(raw)) and halved == raw
    assert (repr(halved), halved.__doc__, halved.__wrapped__) == (repr(raw), raw.__doc__, raw.__wrapped__)
    assert pickle.loads(pickle.dumps(halved)) is halved
    errors = []

    @tracebench.decision
    def decide():
        for argument in (4, 4, 0, []):
            try:
                halved(argument)
            except Exception as error:
                errors.append(type(error))
        library["key"] = 1

    with tracebench.record():
        decide()
    assert errors == [ZeroDivisionError, TypeError] and halved.cache_info()[:2] == (1, 2)
    halved.cache_clear()
    assert raw.cache_info().currsize == 0 and pickle.loads(pickle.dumps(library)) == {"key": 1}


def test_a_stored_application_of_version_2_opens_and_replays(cli, monkeypatch):
    draft = Path(__file__).parents[1] / "draft"
    monkeypatch.setenv("TRACEBENCH_TRUSTED_KEYS", str(draft / "application-key-v2.pem"))
    shown = cli.json("show", draft / "application-v2.tar", "--subject", "ann")["decisions"][-1]
    assert [each["name"] for each in shown["steps"]] == ["base_rate (cache)"]
    assert cli.json("replay", draft / "application-v2.tar", "--trust-code")["counts"] == {"exact": 3}
