"""The claims agent of `examples/`, in two conversations at once. Its servers end with it."""

# example: claims_agent
# imports: openai
# tracker: mlflow wandb none
# hosted: yes

import stand_ins

from office import WORLD, applicants, decided, run

stand_ins.start(WORLD / "payments")

from agent import reply  # noqa: E402

with run():
    for message in ("A pipe burst in my kitchen.", "Yes, please."):
        for who in applicants(2).id:
            decided([who], [list(reply(who, message))])
