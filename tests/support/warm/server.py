"""Imports some modules once, and then forks a process for each command that `client.py` sends.

Usage: python -c THIS_TEXT SOCKET MODULE[:FUNCTION]... It ends when its standard input closes. It is passed as text, since
TraceBench would take a file on a job's stack for the user's own code.
"""

import atexit
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import site
import socket
import sys
import sysconfig
import tempfile
import threading
import time
import types
from contextlib import suppress


def accept_jobs(address):
    """Return a client's request and its open files. Only the job's process returns."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        os.write(1, b"ready\n")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leave no zombies.
        while listener in select.select([listener, sys.stdin], [], [])[0]:
            client = listener.accept()[0]
            if os.fork() == 0:
                break
            client.close()
        else:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with client, client.makefile() as lines:
        files, request = socket.recv_fds(client, 1, 64)[1], json.loads(lines.readline())
        if job := os.fork():
            for each in files:
                os.close(each)
            report_on(job, client)
    return request, files


def report_on(job, client):
    """Send the job's id and then its exit status. If the client is killed first, kill the job."""

    def kill_with_client():
        with suppress(OSError):
            client.recv(1)
        with suppress(ProcessLookupError):
            os.killpg(job, signal.SIGKILL)

    threading.Thread(target=kill_with_client).start()
    with suppress(OSError):
        client.sendall(b"%d\n" % job)
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
    os._exit(0)


def take_over(request, files):
    """Take the client's files, folder and environment, and renew the state that a new process would not inherit."""
    os.setsid()
    spares = [fcntl.fcntl(each, fcntl.F_DUPFD, max(request["descriptors"]) + 1) for each in files]
    for each in files:
        os.close(each)
    for spare, number in zip(spares, request["descriptors"], strict=True):
        os.dup2(spare, number)
        os.close(spare)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None
    time.tzset()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    site.addpackage(sysconfig.get_path("purelib"), "tracebench.pth", None)


def run(arguments):
    """Act as `python ARGUMENTS`."""
    flags = []
    while arguments[0] in ("-B", "-s", "-P"):
        flags.append(arguments.pop(0))
    sys.dont_write_bytecode = "-B" in flags
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    first, *rest = arguments
    if "-P" not in flags:
        sys.path.insert(0, {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.abspath(first))))
    if first == "-m":
        sys.argv = rest
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv, main.__file__ = arguments, os.path.abspath(first)
        with open(first, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    gc.set_threshold(100_000)  # Imports make many objects and little garbage.
    atexit.register(gc.freeze)  # Spares each job the collections at its exit.
    for name in sys.argv[2:]:
        module, _, function = name.partition(":")
        with suppress(ImportError, AttributeError):  # The oldest supported libraries lack some of them.
            imported = importlib.import_module(module)
            if function:
                getattr(imported, function)()
    gc.freeze()
    request, files = accept_jobs(sys.argv[1])
    take_over(request, files)
    run(request["arguments"])
