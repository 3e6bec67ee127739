"""Two turns with the claims agent: python chat.py CUSTOMER"""

import sys

import stand_ins

import tracebench

tracebench.autolog()
stand_ins.start()

from agent import reply  # noqa: E402  (It reads the stand-in's address as it is imported.)

for message in ("A pipe burst in my kitchen.", "Yes, please."):
    print("".join(reply(sys.argv[1], message)))
