"""Stands in for `python`: has a fork server run the command, and passes on its signals and its exit status.

Usage: client.py SOCKET SERVER_SETTINGS PYTHON_ARGUMENTS...
"""

import json
import os
import signal
import socket
import sys


def start_settings(environment):
    """Return, as JSON, the variables that Python or a library reads as it loads, and that a fork would so ignore."""
    endings = ("PYTHONHASHSEED", "_NUM_THREADS", "OPENBLAS_CORETYPE")
    return json.dumps(sorted(each for each in environment.items() if each[0].endswith(endings)))


def main(address, server_settings, *arguments):
    if start_settings(os.environ) != server_settings:
        os.execv(sys.executable, [sys.executable, *arguments])
    descriptors = [
        int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")
    ]
    request = {
        "arguments": arguments,
        "cwd": os.getcwd(),
        "env": dict(os.environ),
        "descriptors": descriptors,
    }
    with socket.socket(socket.AF_UNIX) as server, server.makefile() as replies:
        server.connect(address)
        socket.send_fds(server, [b"."], descriptors)
        server.sendall(json.dumps(request).encode() + b"\n")
        job = int(replies.readline())
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.kill(job, number))
        status = int(replies.readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
