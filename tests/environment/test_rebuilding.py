"""A decision is replayed in the environment that made it. The index here is a folder of real wheels."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tomllib
import zipfile
from base64 import urlsafe_b64encode
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.recordings import files_holding, home
from tracebench.environment import builder, distributions, lock_file
from tracebench.environment.recorded import EnvironmentSpec, Package, Runtime
from tracebench.environment.runtime import describe_runtime
from tracebench.errors import BadInput, Unreachable

pytestmark = pytest.mark.slow


def wheel(folder, name, version, files, requires=(), unlisted=()):
    info = f"{name}-{version}.dist-info"
    head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        **files,
        f"{info}/METADATA": head + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    hashes = {
        path: urlsafe_b64encode(sha256(text.encode()).digest()).decode().rstrip("=")
        for path, text in files.items()
    }
    record = "".join(f"{path},sha256={each},{len(files[path])}\n" for path, each in hashes.items())
    Path(folder).mkdir(exist_ok=True)
    with zipfile.ZipFile(f"{folder}/{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in {**files, **dict(unlisted), f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}.items():
            archive.writestr(path, text)


RATES = {"rates/__init__.py": "RATE = 2\n", "rates-1.0.data/data/share/rates.txt": "about"}


def install(*names, installer="uv"):
    flags = ["install", "-q", "--no-index", "--find-links", "wheels", "--prefix", "env", *names]
    command = ["pip", *flags] if installer == "pip" else ["uv", "pip", *flags, "--no-cache"]
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
    return str(next(Path("env").glob("lib/*/site-packages")).absolute())


@pytest.fixture
def wanted(request):
    """One installed package, which uv must find again."""
    wheel("wheels", "rates", "1.0", RATES)
    os.environ.update(UV_FIND_LINKS="wheels", UV_NO_INDEX="1", UV_NO_CACHE="1")
    found = distributions.find_packages([install("rates", installer=getattr(request, "param", "uv"))])[
        "rates"
    ].description
    runtime = Runtime.model_validate({**describe_runtime(), "used": {"rates": found}})
    return EnvironmentSpec(runtime, dict(runtime.used))


@pytest.mark.parametrize("wanted", ["pip"], indirect=True)
def test_only_the_recorded_wheel_is_installed_and_it_is_cached(wanted):
    for files, unlisted in (
        ({**RATES, "rates/__init__.py": "RATE = 3\n"}, ()),
        (RATES, {"rates/__init__.py": "RATE = 3\n"}),
    ):
        wheel("wheels", "rates", "1.0", files, unlisted=unlisted)
        with pytest.raises(Unreachable, match="rates"):
            builder.rebuild(wanted)
    assert not list(home().glob("environments/*"))
    wheel("wheels", "rates", "1.0", RATES)
    built = builder.rebuild(wanted)
    shutil.rmtree("wheels")
    assert (
        builder.rebuild(wanted) == built
        and (built.packages / "rates/__init__.py").read_text() == "RATE = 2\n"
    )


def test_what_cannot_be_had_is_named(wanted):
    wanted.packages["absent-one"] = Package(version="1", files_sha256="0" * 64)
    with pytest.raises(Unreachable, match="is not available.*absent-one"):
        builder.rebuild(wanted)
    os.environ.update(PYENV_ROOT="none", PATH=str(Path(sys.executable).parent))
    for field, value in {"python": "CPython 3.99.1", "system": "Plan9 mips"}.items():
        with pytest.raises(Unreachable, match=value):
            builder.rebuild(EnvironmentSpec(wanted.runtime.model_copy(update={field: value})))


def test_a_package_with_no_hash_comes_only_from_a_place_that_the_user_names(wanted):
    wanted.packages["rates"] = Package(version="1.0")
    assert "no hashes" in builder.rebuild(wanted).notes[-1]
    for name in [each for each in os.environ if each.startswith(("UV_", "PIP_")) and "PYTHON" not in each]:
        del os.environ[name]
    with pytest.raises(BadInput, match="no hash of rates.*UV_DEFAULT_INDEX"):
        builder.rebuild(wanted)


def test_a_released_record_gets_what_its_model_needs_at_the_listed_versions(wanted):
    wheel("wheels", "rates", "2.0", RATES), wheel("wheels", "unlisted", "3.0", {"unlisted.py": ""})
    wheel("wheels", "pricing", "1.0", {"pricing.py": ""}, ["rates", "unlisted"])
    listed = {"pricing": "1.0", "rates": "1.0", "unrelated": "9", "tracebench": "0.1.0"}
    old = wanted.runtime.model_copy(update={"used": None, "packages": listed})
    built = builder.rebuild(EnvironmentSpec(old, libraries={"pricing"}))
    found = {name: each.version for name, each in distributions.find_packages([str(built.packages)]).items()}
    assert found == {"pricing": "1.0", "rates": "1.0", "unlisted": "3.0"} and "no hashes" in built.notes[-1]


def test_a_lock_file_has_the_recorded_versions_and_uv_installs_it(wanted):
    text, failure = lock_file.pylock(wanted)
    [package] = tomllib.loads(text)["packages"]
    assert (package["name"], package["version"], failure) == ("rates", "1.0", None)
    Path("pylock.toml").write_text(text)
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", "-q", "--target", "t", "-r", "pylock.toml"], check=True
    )
    assert Path("t/rates").is_dir()


@given(
    st.text("abc:%!", min_size=1),
    st.sampled_from(["https://{}@host/a.whl", "git+ssh://git:{}@host/a", "https://host/a?sig={}"]),
)
def test_an_origin_has_no_credential(secret, url):
    assert (
        "SECRET" not in (origin := distributions.without_credentials(url.format(f"SECRET{secret}")))
        and "host/a" in origin
    )


JOB = """
    import tracebench

    @tracebench.decision
    def decide(amount):
        import pricing  # Only now, after the recording has begun.
        return pricing.price(amount)

    decide(21)
"""


def test_sealed_packages_replay_with_no_index_and_stay_in_the_clean_room(ran, cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        reaching = f"import os, socket; os.environ.get('TRACEBENCH_REPLAYING') and socket.socket().connect_ex({server.getsockname()})"
        pricing = {"pricing.py": "def price(amount):\n    return 2 * amount\n"}
        wheel("wheels", "rates", "1.0", RATES), wheel("wheels", "unused", "1.0", {"unused.py": ""})
        wheel("wheels", "pricing", "1.0", pricing, ["rates", "unused; extra == 'more'"])
        wheel("wheels", "pricing", "2.0", {**pricing, "pricing.pth": reaching + "\n"})
        variables = {"PYTHONPATH": install("pricing==1.0", "unused"), "TRACEBENCH_SEAL_PACKAGES": "1"}
        job = ran(JOB, environment=variables)
        sealed = set(home().glob("store/blobs/**/*"))
        first, _ = job.run, ran(JOB, environment={**variables, "PYTHONPATH": install("pricing==2.0")})
        [second] = set(home().glob("store/runs/*")) - {first}
        assert (
            sum(
                each.stat().st_size
                for each in set(home().glob("store/blobs/**/*")) - sealed
                if each.is_file()
            )
            < 1e5
        )
        shutil.rmtree("env"), shutil.rmtree("wheels")
        os.environ.update(UV_NO_INDEX="1", UV_OFFLINE="1", UV_NO_CACHE="1")

        failed = cli("replay", first, "--trust-code", "--requirements", "used.txt")
        assert (
            failed.code == 1
            and "pricing" in failed.out
            and f"replay {first} --env recorded --trust-code" in failed.out
        )
        used = Path("used.txt").read_text()
        assert (
            "pricing==1.0" in used and "rates==1.0" in used and "unused" not in used and "torch" not in used
        )
        cli("replay", first, "--env", "recorded").refused(2, "needs --trust-code")
        verdict = job.replayed("--env", "recorded", "--attach")
        assert (verdict["counts"], verdict["isolation"], verdict["runtime_differences"]) == (
            {"exact": 1},
            "os",
            [],
        )
        assert (job.audit()["runtime_held"], job.audit()["proof"]["state"]) == (True, "proved")
        [finding] = cli.json("replay", second, "--env", "recorded", "--trust-code", code=1)["findings"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert finding["code"] == "reached_out"


def test_nothing_is_attached_if_a_package_cannot_be_had(ran, cli):
    wheel("wheels", "pricing", "1.0", {"pricing.py": "price = abs\n"})
    [direct] = Path(site := install("./wheels/pricing-1.0-py3-none-any.whl")).glob("pricing*/direct_url.json")
    direct.write_text(
        json.dumps({"url": "https://ann:hunter2-token@127.0.0.1:1/pricing-1.0-py3-none-any.whl"})
    )
    job = ran(JOB, environment={"PYTHONPATH": site})
    assert (
        not job.audit()["runtime_held"]
        and "named, not held" in job.audit()["components"]["runtime_digest"]["source"]
    )
    os.environ.update(UV_NO_INDEX="1", UV_HTTP_RETRIES="0")
    cli("replay", job.run, "--env", "recorded", "--trust-code", "--attach").refused(
        3, "is not available", "pricing"
    )
    assert not list(job.run.glob("verdicts/*")) and not files_holding(home(), b"hunter2")
