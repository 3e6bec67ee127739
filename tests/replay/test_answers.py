import json

import pytest

from tracebench.replay.answers import compare_answers, parse_answer


def reply(finish="stop", logprob=None, **message):
    scored = {"content": [{"id": 7, "logprob": logprob}]} if logprob else None
    choice = {"index": 0, "message": message, "finish_reason": finish, "logprobs": scored}
    return json.dumps({"id": "one", "created": 1, "choices": [choice], "usage": {"total_tokens": 3}})


def stream(*deltas, finish="stop"):
    choices = [*({"delta": each} for each in deltas), *([{"finish_reason": finish}] if finish else [])]
    return "".join(f"data: {json.dumps({'id': 'two', 'choices': [each]})}\r\n\r\n" for each in choices)


def pays(arguments, name="pay", **more):
    return {"tool_calls": [{**more, "function": {"name": name, "arguments": arguments}}]}


def vector(*numbers):
    return {"data": [{"index": 0, "embedding": list(numbers)}]}


@pytest.mark.parametrize(
    ("recorded", "new", "expected"),
    [
        (reply(content="a b"), stream({"content": "a"}, {"content": " b"}), "same"),
        (reply(content="a"), reply(content="a b"), "other texts"),
        (reply(content="a"), reply("length", content="a"), "other texts"),
        (reply(content="a", reasoning_content="x"), reply(content="a"), "other texts"),
        (
            reply(**pays("[40]", id="x")),
            stream(pays("[4", index=0, id="y"), pays("0]", None, index=0)),
            "same",
        ),
        (reply(**pays("[40]")), reply(**pays("[41]")), "other texts"),
        (reply(**pays("[40]")), reply(**pays("[40]", "refund")), "other texts"),
        (stream({"content": "a"}, finish=None) + 'data: {"cho', reply(content="a b"), "same"),
        (stream({"content": "b"}, finish=None), reply(content="a b"), "other texts"),
        (reply(content="a", logprob=-1.0), reply(content="a", logprob=-1.01), "close"),
        (reply(content="a", logprob=-1.0), reply(content="a", logprob=-1.2), "other numbers"),
        (vector(0.5, 0.25), {"data": [{"embedding": "AAAAPwAAgD4="}]}, "same"),
        (vector(0.5, 0.25), vector(0.5, 0.2501), "close"),
        (vector(0.5, 0.25), vector(0.5, 0.26), "other numbers"),
        (vector(0.5, 0.25), vector(0.5), "other numbers"),
        # llama.cpp's own endpoints.
        (vector(0.5, 0.25), [{"index": 0, "embedding": [[0.5, 0.25]]}], "same"),
        ({"content": "a", "stop_type": "eos"}, {"content": "a", "stop_type": "limit"}, "other texts"),
    ],
)
def test_only_what_the_model_said_is_compared(recorded, new, expected):
    assert compare_answers(parse_answer(recorded), parse_answer(new)) == expected


@pytest.mark.parametrize(
    "body", ["", "<html>", "{}", '{"error": "full"}', stream({"role": "x"}, finish=None)]
)
def test_a_reply_with_no_answer_is_never_the_same_as_another(body):
    with pytest.raises(ValueError, match="the reply holds"):
        parse_answer(body)
