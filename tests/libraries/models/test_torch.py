import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import tracebench
from tests.support import models
from tests.support.cli import assert_exact, assert_uncounted, shares

ROWS = torch.arange(12.0).reshape(4, 3)


def network():
    return nn.Sequential(nn.Sequential(nn.Linear(3, 4)).eval(), nn.Dropout(), nn.Linear(4, 1))


def train_step(model):
    loss = nn.MSELoss().eval()(model.train()(ROWS), ROWS[:, :1])
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.001).step()


@pytest.mark.slow
def test_only_the_outermost_call_of_a_model_that_is_not_training_is_a_decision(watched, cli):
    with watched() as run:
        (model := network())[0].eval()
        train_step(model.eval())
        model.eval()(ROWS.clone().requires_grad_()).sum().backward()  # A saliency map.
        with torch.no_grad():
            model(nn.Flatten().eval()(ROWS))
        torch.save(model, "model.pt")
        torch.load("model.pt", weights_only=False)(ROWS[:1])
        assert b"tracebench" not in pickle.dumps(copy.deepcopy(model))
    assert_exact(cli, run, 5, "--trust-code")


def test_validation_at_every_epoch_becomes_a_gap(watched, cli):
    with watched() as run:
        model = network()
        for _ in range(6):
            train_step(model)
            model.eval()(ROWS)
    assert len(list(tracebench.read_decisions(run))) == 12 and shares(cli.audit(run))[0] < 100


class Scorer(nn.Linear):
    def forward(self, rows, labels=None):
        return super().forward(rows)


def test_a_call_with_labels_is_no_decision(watched):
    with watched() as run, torch.no_grad():
        (model := Scorer(3, 1).eval())(ROWS, labels=ROWS[:, 0])
        model(ROWS[:1])
    assert len(list(tracebench.read_decisions(run))) == 1


def test_a_model_left_in_training_mode_is_a_gap(watched, cli):
    with watched() as run, torch.no_grad():
        network().train(False)(ROWS)
        (model := network()).load_state_dict(network().state_dict())
        model(ROWS)
    assert_uncounted(cli, run, 4)


@pytest.mark.slow
def test_a_model_still_compiles_into_one_graph_and_its_calls_are_a_gap(watched, cli):
    with watched() as run, torch.no_grad():
        expected = (model := network().eval())(ROWS)
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(ROWS), expected)
        with tracebench.exclude():  # Even unwatched, torch 2.4 cannot put `eval` into a graph.
            is_whole = torch.__version__ >= "2.5"
            compiled = torch.compile(lambda rows: model.eval()(rows), backend="eager", fullgraph=is_whole)
            assert torch.equal(compiled(ROWS), expected)
    assert_uncounted(cli, run, 4)


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: torch.export.export(model, (ROWS,)).module(),
        lambda model: torch.jit.script(model).eval(),
        lambda model: torch.jit.script(model),
        lambda model: torch.jit.trace(model, ROWS, check_trace=False),
    ],
    ids=["export", "script and eval", "script", "trace"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_model_still_converts_and_the_calls_of_the_result_are_a_gap(watched, cli, convert):
    with watched() as run:
        expected = (model := network().eval())(ROWS)
        assert torch.equal(convert(model)(ROWS), expected)
    assert_uncounted(cli, run, 4)


def saved_bert(cls):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    cls(transformers.BertConfig(num_labels=1, **sizes, **models.SPECIAL)).save_pretrained(cls.__name__)
    models.tokenizer().save_pretrained(cls.__name__)
    return cls.__name__


@pytest.mark.slow
def test_each_text_that_is_encoded_or_scored_replays_with_no_trust(watched, cli):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    with watched() as run:
        encoder = SentenceTransformer(saved_bert(transformers.BertModel), local_files_only=True)
        encoder.encode(models.PROMPTS, normalize_embeddings=True, batch_size=2)
        encoder.encode_query("w1 w2")
        encoder.max_seq_length, encoder.truncate_dim = 2, 4
        encoder.encode(models.PROMPTS, convert_to_tensor=True)
        next(encoder.parameters()).data.mul_(2)
        encoder.encode(models.PROMPTS)
        scorer = CrossEncoder(saved_bert(transformers.BertForSequenceClassification), local_files_only=True)
        scorer.predict(("w1", "w2 w3"))
        scorer.rank("w4", models.PROMPTS)
    assert next(iter(tracebench.read_decisions(run))).request == models.PROMPTS[0]
    assert_exact(cli, run, 14)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 1)])

    def forward(self, rows):
        return self.layers[0](rows)

    def approves(self, rows):
        return self.layers[0](rows) > 0


@pytest.mark.parametrize("method", ["forward", "approves"])
def test_a_call_that_goes_round_the_model_is_a_gap(watched, cli, method):
    with watched() as run:
        (model := Stack().eval())(ROWS)
        getattr(model, method)(ROWS)
    assert_uncounted(cli, run, 4)


def test_fx_traces_a_watched_model_into_the_same_graph(watched, cli):
    expected = torch.fx.symbolic_trace(Stack()).code
    with watched() as run:
        (model := Stack().eval())(ROWS)
        assert torch.fx.symbolic_trace(model).code == expected
    assert shares(cli.audit(run)) == [100] * 3


@pytest.mark.parametrize(
    ("call", "share"),
    [
        (lambda model, ids: model.bert(ids), 0),
        (lambda model, ids: model.forward(ids), 0),
        (lambda model, ids: model(ids, labels=torch.zeros(1)), 100),
    ],
    ids=["no head", "forward", "validation"],
)
@pytest.mark.slow
def test_a_transformers_call_that_is_not_recorded_is_a_gap(watched, cli, call, share):
    cls, ids = transformers.BertForSequenceClassification, torch.tensor([[3, 4]])
    with watched() as run, torch.no_grad():
        (model := cls.from_pretrained(saved_bert(cls)))(ids)
        call(model, ids)
    assert shares(cli.audit(run)) == [share] * 3


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.ones(3))

    def forward(self, rows):
        return nn.functional.relu(rows @ self.weights)


@pytest.mark.slow
def test_a_module_that_was_ready_before_autologging_or_is_a_copy_is_recorded(watched, cli):
    early, bare = network().eval(), Weighted().eval()
    saved = pickle.dumps(early)
    with watched() as run:
        early(ROWS)
        pickle.loads(saved)(ROWS)
        copy.deepcopy(early)(ROWS)
        bare(ROWS)
        bare.forward(ROWS[:1])
    assert_exact(cli, run, 17, "--trust-code")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [Weighted, lambda: nn.Linear(3, 1)], ids=["own", "Linear"])
def test_a_module_with_no_layers_still_converts(watched, make):
    code = torch.fx.symbolic_trace(model := make()).code
    with watched(), tracebench.exclude():
        expected = model.eval()(ROWS)
        assert torch.fx.symbolic_trace(model).code == code
        for converted in (
            torch.jit.script(model),
            torch.export.export(model, (ROWS,)).module(),
            torch.compile(model, backend="eager", fullgraph=True),
            torch.compile(lambda rows: model.forward(rows), backend="eager", fullgraph=True),
        ):
            assert torch.equal(converted(ROWS), expected)


class Broken(Stack):
    def forward(self, rows):
        torch._dynamo.graph_break()
        return self.layers[0](rows)


@pytest.mark.slow
@pytest.mark.parametrize("make", [network, Broken, models.classifier])
def test_a_call_inside_a_compiled_function_is_a_gap_unless_it_trains_or_is_excluded(lab, cli, make):
    def share_after(call):
        with lab.run() as run:
            other(ROWS)
            call()
        return shares(cli.audit(run))[0]

    def backend(graph, _):
        graphs.append(graph)
        return graph

    tracebench.autolog()
    torch.compiler.reset()
    graphs, model, other = [], make().eval(), network().eval()
    rows = torch.tensor([[3, 4]]) if make is models.classifier else ROWS
    compiled = torch.compile(lambda: model(rows)[0].sum(), backend=backend, fullgraph=make is not Broken)
    assert share_after(tracebench.exclude()(compiled)) == 100
    graphs.clear()
    assert share_after(compiled) != 100 and not graphs
    model.train()
    assert share_after(lambda: compiled().backward()) == 100
