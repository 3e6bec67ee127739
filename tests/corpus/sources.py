"""The sources of outside state that a generated decision may use, each with what the product promises about it."""

from enum import Enum, auto
from typing import NamedTuple


class Promise(Enum):
    EXACT = auto()
    """It is recorded or harmless: there is no gap, and it replays exact."""
    NOTICED = auto()
    """It replays exact, or is a gap at capture time."""
    TRIED = auto()
    """Only a replay can find it."""


class Source(NamedTuple):
    body: str
    """Statements about `who` and `amount`. The last line is an expression, whose value goes into the answer."""
    set_up: str = ""
    """Top-level statements of the module that the body is in."""
    each_person: str = ""
    """A statement of the script's loop. If it sets a variable of `set_up`, the body is in the script too."""
    varies: bool = False
    """Whether two runs of the job give different values."""


FILES = {
    "limits.txt": "100\n200\n300\n",
    "large.txt": "".join(f"{number:09}\n" for number in range(6000)),
    "config.json": '{"margin": 3}',
    "inbox/a.txt": "first",
    "inbox/old/b.txt": "second",
    "late.py": "FACTOR = 3",
    "desk.py": "form, notes = {}, {'reason': ''}",
}
VARIABLES = {"REGION": "north", "LIMIT_ANN": "5", "LIMIT_BOB": "6", "TZ": "Asia/Kolkata"}

_QUOTE = "@tracebench.step\ndef quote(key):\n    return time.time_ns() % 99991"
_BANK = """bank = sqlite3.connect('bank.db', check_same_thread=False)
bank.executescript("create table if not exists paid (who, amount); insert into paid values ('ann-81', 1)")"""


def _cached(name, decorator):
    set_up = f"{_QUOTE}\n@{decorator}\ndef {name}(key):\n    return quote(key)"
    return Source(f"{name}('EUR'), {name}(who)", set_up, varies=True)


_CACHES = {
    "lru_cache": _cached("least_recent", "functools.lru_cache(maxsize=2)"),
    "cache": _cached("for_ever", "functools.cache"),
    "ttl_cache": _cached("for_a_while", "cachetools.cached(cachetools.TTLCache(8, 600))"),
    "ttl_function": _cached("for_a_minute", "cachetools.func.ttl_cache(ttl=60)"),
    "cache_object": Source(
        "if who not in QUOTES:\n    QUOTES[who] = quote(who)\nQUOTES[who]",
        f"{_QUOTE}\nQUOTES = cachetools.TTLCache(8, 600)",
        varies=True,
    ),
    "cached_file": Source(
        "limits()",
        "@functools.cache\ndef limits():\n    return pathlib.Path('limits.txt').read_text().split()",
    ),
    "cached_clock": Source(
        "first_seen(who)", "@functools.lru_cache\ndef first_seen(who):\n    return time.time()", varies=True
    ),
    "cached_property": Source(
        "market.rate",
        f"{_QUOTE}\nclass Market:\n    @functools.cached_property\n    def rate(self):\n        return quote('USD')\n"
        "market = Market()",
        varies=True,
    ),
}
_MEMORY = {
    "global_number": Source("global served\nserved += amount\nserved", "served = 0"),
    "count": Source("next(TICKETS)", "TICKETS = itertools.count(7)"),
    "counter": Source("ATTEMPTS[who] += 1\nATTEMPTS[who]", "ATTEMPTS = collections.Counter()"),
    "dict": Source("SPENT[who] = SPENT.get(who, 0) + amount\nSPENT[who]", "SPENT = {}"),
    "set": Source("is_known = who in KNOWN\nKNOWN.add(who)\nis_known", "KNOWN = set()"),
    "lists_by_key": Source(
        "AMOUNTS[who].append(amount)\nsum(AMOUNTS[who])", "AMOUNTS = collections.defaultdict(list)"
    ),
    "log_list": Source("JOURNAL.append(who)\namount", "JOURNAL = []"),
    "class_attribute": Source("Tally.total += amount\nTally.total", "class Tally:\n    total = 0"),
    "attribute": Source("meter.used += 1\nmeter.used", "meter = types.SimpleNamespace(used=0)"),
    "closure": Source(
        "following()",
        "def numbering():\n    last = 0\n    def following():\n        nonlocal last\n        last += 1\n"
        "        return last\n    return following\nfollowing = numbering()",
    ),
    "default_argument": Source(
        "repeats(who)",
        "def repeats(key, seen={}):\n    seen[key] = seen.get(key, 0) + 1\n    return seen[key]",
    ),
    "top_level_text": Source("remark.upper()", "remark = ''", "remark = f'{who} asks for {amount}'"),
    "top_level_number": Source("amount * weight", "weight = 1", "weight = amount / 4"),
    "top_level_dict": Source("form['reason']", "form = {}", "form = {'reason': who[::-1]}"),
}
_FILES = {
    "listdir": Source("os.listdir('inbox')", "", "pathlib.Path('inbox', str(amount)).touch()"),
    "glob": Source(
        "glob.glob('inbox/**/*.txt', recursive=True), list(map(str, pathlib.Path('inbox').rglob('b*')))"
    ),
    "walk": Source("list(os.walk('inbox'))"),
    "scandir": Source(
        "[(each.name, each.is_dir(), each.stat().st_mtime) for each in os.scandir('inbox')]", varies=True
    ),
    "exists": Source(
        "os.path.exists('stop'), os.path.getsize('limits.txt')",
        "",
        "amount > 10 and open('stop', 'w').close()",
    ),
    "whole_file": Source(
        "pathlib.Path('rate.txt').read_text()", "", "pathlib.Path('rate.txt').write_text(str(amount))"
    ),
    "first_line": Source("with open('limits.txt') as lines:\n    line = next(lines)\nline"),
    "part_of_a_file": Source(
        "with open('large.txt', 'rb') as large:\n    large.seek(amount * 90)\n    part = large.read(20)\npart.decode()"
    ),
    "appended_file": Source(
        "with open('ledger.txt', 'a') as ledger:\n    ledger.write(who)\nlen(pathlib.Path('ledger.txt').read_text())"
    ),
    "absent_file": Source(
        "try:\n    found = open('absent.txt').read()\nexcept OSError as error:\n    found = error.errno\nfound"
    ),
    "start_up_config": Source(
        "CONFIG['margin']", "CONFIG = json.loads(pathlib.Path('config.json').read_text())"
    ),
    "temporary_file": Source(
        "with tempfile.NamedTemporaryFile('w+') as draft:\n    draft.write(who)\n    draft.flush()\n"
        "    text = open(draft.name).read()\ntext"
    ),
    "temporary_folder": Source(
        "with tempfile.TemporaryDirectory() as made:\n    pathlib.Path(made, who).touch()\n    names = os.listdir(made)\nnames"
    ),
    "variable": Source("os.environ['REGION'], os.getenv('NOT_SET', 'default')"),
    "start_up_variable": Source("REGION", "REGION = os.getenv('REGION')"),
    "sqlite_file": Source(
        "with contextlib.closing(sqlite3.connect('bank.db')) as own:\n"
        "    rows = own.execute('select count(*) from paid where who = ?', [who]).fetchall()\nrows",
        _BANK,
    ),
    "sqlite_memory": Source(
        "visits.execute('insert into visits values (?)', [who])\nvisits.execute('select count(*) from visits').fetchone()",
        "visits = sqlite3.connect(':memory:', check_same_thread=False)\nvisits.execute('create table visits (who)')",
    ),
    "sqlite_connection": Source(
        "[row[0] for row in bank.execute('select random() from paid')]", _BANK, varies=True
    ),
}
_TIME_AND_CHANCE = {
    "time_zone": Source(
        "datetime.datetime.fromtimestamp(amount).isoformat(), time.strftime('%z %Z'), time.timezone"
    ),
    "local_time": Source(
        "datetime.datetime.now().astimezone().isoformat(), time.localtime()[:6]", varies=True
    ),
    "datetime_subclass": Source(
        "Moment.now().isoformat(), str(Moment.today())",
        "class Moment(datetime.datetime):\n    pass",
        varies=True,
    ),
    "clocks": Source(
        "time.time(), time.monotonic_ns(), time.perf_counter(), time.process_time()", varies=True
    ),
    "imported_clock": Source("now_ns()", "from time import time_ns as now_ns", varies=True),
    "default_factory": Source(
        "Receipt().time",
        "@dataclasses.dataclass\nclass Receipt:\n    time: float = dataclasses.field(default_factory=time.time)",
        varies=True,
    ),
    "random": Source("random.random(), random.sample(range(99), 2), random.gauss(0, 1)", "random.seed(7)"),
    "own_generator": Source("dice.randrange(10**6), random.Random(who).random()", "dice = random.Random(5)"),
    "uuid": Source("str(uuid.uuid4())", varies=True),
}
_ADDRESS = "ADDRESS = os.environ['PROVIDER']"
_HTTP = {
    name: Source(body, f"{_ADDRESS}\n{set_up}", varies=True)
    for name, (body, set_up) in {
        "httpx": (
            "client.get('/score', params={'who': who}).json()",
            "client = httpx.Client(base_url=ADDRESS, verify=False)",
        ),
        "httpx_upload": (
            "httpx.post(ADDRESS, files={'scan': open('limits.txt', 'rb')}, verify=False).json()",
            "",
        ),
        "requests": ("web.post(ADDRESS, json={'who': who}).headers['x-score']", "web = requests.Session()"),
        "requests_upload": ("requests.post(ADDRESS, data=open('large.txt', 'rb')).json()", ""),
    }.items()
}
_HARMLESS = {
    "logging": Source(
        "log.warning('%s asks for %d', who, amount)",
        "log = logging.getLogger('job')\nlog.addHandler(logging.FileHandler('job.log', delay=True))",
    ),
    "rotating_log": Source(
        "rotated.error(who)",
        "rotated = logging.getLogger('rotated')\n"
        "rotated.addHandler(logging.handlers.RotatingFileHandler('rotated.log', maxBytes=9, backupCount=1))",
    ),
    "print": Source("print('looking at', who, flush=True), print(amount, file=sys.stderr)"),
    "warning": Source("warnings.warn(f'{amount} is much')"),
    "lazy_import": Source("import fractions, late\nstr(fractions.Fraction(amount, late.FACTOR))"),
    "lock": Source("with LOCK:\n    time.sleep(0.001)\namount", "LOCK = threading.Lock()"),
    "sorted_set": Source("sorted({who, 'debt', 'age', 'income'}), re.findall('[a-z]+', who)"),
}
_NOTICED = {
    "history": Source("HISTORY.append(amount)\nsum(HISTORY)", "HISTORY = []"),
    "window": Source("RECENT.append(who)\nRECENT.count(who)", "RECENT = collections.deque(maxlen=3)"),
    "last_person": Source("global last\nbefore, last = last, who\nbefore", "last = ''"),
    "whole_table": Source("OWED[who] = amount\nmax(OWED.values()), len(OWED)", "OWED = {}"),
    "other_modules_value": Source("desk.form['reason']", "import desk", "desk.form = {'reason': who[::-1]}"),
    "updated_table": Source("desk.notes['reason']", "import desk", "desk.notes.update(reason=who[::-1])"),
    "iterator": Source("next(DESKS)", "DESKS = itertools.cycle('abc')"),
    "function_attribute": Source(
        "marker.calls += 1\nmarker.calls", "def marker():\n    pass\nmarker.calls = 0"
    ),
    "cache_statistics": Source(
        "double(who), double.cache_info().hits", "@functools.cache\ndef double(key):\n    return key * 2"
    ),
    "start_up_clock": Source("STARTED.isoformat()", "STARTED = datetime.datetime.now()", varies=True),
    "start_up_id": Source("BATCH", "BATCH = uuid.uuid4().hex", varies=True),
    "start_up_data": Source("LIMITS[1]", "LIMITS = open('limits.txt').read().split()"),
    "start_up_listing": Source("sorted(WAITING)", "WAITING = os.listdir('inbox')"),
    "open_file": Source("feed.readline()", "feed = open('large.txt')"),
    "os_open": Source(
        "descriptor = os.open('limits.txt', os.O_RDONLY)\nos.read(descriptor, 3).decode(), os.close(descriptor)"
    ),
    "computed_variable": Source("os.environ.get('LIMIT_' + who[:3].upper())"),
    "changed_variable": Source("os.environ['TIER']", "", "os.environ['TIER'] = str(amount)"),
    "all_variables": Source("sorted(name for name in os.environ if name.startswith('LIMIT_'))"),
    "working_folder": Source("os.path.basename(os.getcwd())"),
    "secrets": Source("secrets.token_hex(4)", varies=True),
    "unseeded_generator": Source("random.Random().random(), random.SystemRandom().random()", varies=True),
    "process_id": Source("os.getpid()", varies=True),
    "subprocess": Source("subprocess.check_output(['cat', 'limits.txt'], text=True)"),
    "urllib": Source("json.load(urllib.request.urlopen(ADDRESS, who.encode()))", _ADDRESS, varies=True),
    "socket": Source(
        "with socket.create_connection(('127.0.0.1', int(ADDRESS.rpartition(':')[2]))) as line:\n"
        "    line.sendall(b'GET /raw HTTP/1.0\\r\\n\\r\\n')\n    reply = [each for each, _ in zip(line.makefile(), range(5))]\nreply",
        _ADDRESS,
        varies=True,
    ),
}
_TRIED = {
    "set_order": Source("list({who, *'abcdefghijkl'})", varies=True),
    "hash": Source("hash(who) % 10**9", varies=True),
}
BY_PROMISE = {
    Promise.EXACT: _CACHES | _MEMORY | _FILES | _TIME_AND_CHANCE | _HTTP | _HARMLESS,
    Promise.NOTICED: _NOTICED,
    Promise.TRIED: _TRIED,
}
SOURCES = {name: source for sources in BY_PROMISE.values() for name, source in sources.items()}
