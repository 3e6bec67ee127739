"""Writes jobs that mix kinds of input, shapes of output, and ways of sharing out the work."""

import random

INPUTS = {
    "frame": "rows",
    "shuffled": "rows.sample(frac=1, random_state=1)",
    "labelled": "rows.set_axis([f'case {n}' for n in rows.index])",
    "records": "rows.to_dict('records')",
}
# What the model returns, from its frame `scored`; and one person's answer, from her `id` and her `score`.
OUTPUTS = {
    "array": ("scored.score.to_numpy()", "score"),
    "sorted": ("scored.sort_values('score')[['id', 'score']]", "{'id': id, 'score': score}"),
    "renumbered": (
        "scored.sort_values('score')[['id', 'score']].reset_index(drop=True)",
        "{'id': id, 'score': score}",
    ),
    "nested": ("{'predictions': {'score': scored.score.tolist()}}", "{'predictions': {'score': score}}"),
    "filtered": ("scored[scored.score > scored.score.min()]", None),
    "scalar": ("float(scored.score.mean())", None),
}
WORKERS = {
    "inline": "contextlib.nullcontext(builtins)",
    "threads": "futures.ThreadPoolExecutor(2)",
    "forks": "futures.ProcessPoolExecutor(2, multiprocessing.get_context('fork'))",
    "spawns": "futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))",
}
TEMPLATE = """
# opaque: yes
{together}
import builtins, contextlib, multiprocessing
from concurrent import futures
import mlflow, pandas as pd
from office import applicants, decided, logged, run

class Policy(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        scored = pd.DataFrame(model_input)
        scored = scored.assign(score=scored.income - scored.debts)
        return {output}

def work(uri, start):
    rows = applicants({size}, start)
    mlflow.pyfunc.load_model(uri).predict({given})
    decided(rows.id, [{answer} for id, score in zip(rows.id, rows.income - rows.debts)])

if __name__ == "__main__":
    uri = logged("pyfunc", python_model=Policy())
    with run(), {workers} as pool:
        list(pool.map(work, [uri] * {calls}, range(0, 1000, 100)[:{calls}]))
"""


def generated(seed):
    """Seeds 0 to 5 cover every kind of each, and so does each later six."""

    def pick(kinds):
        return random.Random(f"{seed // 6} {sorted(kinds)}").sample(sorted(kinds), len(kinds))[
            seed % 6 % len(kinds)
        ]

    (output, answer), draw = OUTPUTS[pick(OUTPUTS)], random.Random(seed)
    return TEMPLATE.format(
        together="" if answer else "# together: yes",
        output=output,
        answer=answer,
        given=INPUTS[pick(INPUTS)],
        workers=WORKERS[pick(WORKERS)],
        size=draw.randint(3, 9),
        calls=draw.randint(2, 3) if answer else 1,
    )
