"""The default proof in a service under steady load: the CPU time of its samples, beside the service's own.

Segments are sealed every 20 seconds, not every 60, so that a short run has its first sample early. It ends with that sample,
where the share is highest, since no other is taken until the share has room for it.
"""

import os
import sys
import time
from pathlib import Path

from benchmarks.harness import SCALE, Taken, row

SERVICE = """
import tracebench

@tracebench.decision(subject="customer")
def decide(customer):
    return sum(customer * n % 7 for n in range(20_000)) % 2 == 0
"""


def main():
    os.environ["TRACEBENCH_PROVE"] = "1"
    Path("service.py").write_text(SERVICE)
    sys.path.insert(0, os.getcwd())
    import service

    import tracebench
    from tracebench.audit.service_proof import ServiceProof

    in_threads, sample = [], ServiceProof._sample

    def timed_sample(*arguments):
        sample(*arguments)
        in_threads.append(time.thread_time())

    ServiceProof._sample = timed_sample
    with tracebench.record(segment_seconds=20):
        customer = 0
        while time.process_time() < 100 * SCALE or not in_threads:
            service.decide(customer := customer + 1)
        times = os.times()
    proof = times.children_user + times.children_system + sum(in_threads)
    own = times.user + times.system - sum(in_threads)
    row("The default proof in a busy service, CPU time", Taken(proof), "The service's own", Taken(own), 0.03)


if __name__ == "__main__":
    main()
