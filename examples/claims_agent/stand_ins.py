"""A scripted stand-in, on loopback, for the model's provider and for the insurer's back office."""

import json
import os
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOPICS = ("pipe", "bicycle", "wear")


def next_message(messages):
    """The text that the stand-in model says, and the tools that it calls."""
    last, asked = messages[-1], [each["content"] for each in messages if each["role"] == "user"]
    customer = {"customer": asked[0].partition(":")[0]}
    if last["role"] == "tool":
        is_paid = "receipt" in last["content"]
        return "We have paid 400 into your account." if is_paid else "That is covered. Shall I pay 400?", []
    if len(asked) == 1:
        return "", [("look_up_policy", customer), ("earlier_claims", customer)]
    return "", [("pay", {**customer, "amount": 400})]


def events(messages):
    text, calls = next_message(messages)
    deltas = [{"role": "assistant", "content": ""}, *({"content": f"{word} "} for word in text.split())]
    for at, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        deltas.append({"tool_calls": [{"index": at, "id": f"call_{uuid.uuid4().hex}", "function": function}]})
    for delta in (*deltas, {}):
        choice = {"index": 0, "delta": delta, "finish_reason": None if delta else "stop"}
        yield json.dumps({"id": "chat", "model": "gpt-4o-2024-08-06", "choices": [choice]})
    yield "[DONE]"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer([json.dumps({"cover": "home", "excess": 100} if "policies" in self.path else [])])

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.endswith("/embeddings"):
            vectors = ([0.1, *(float(each in text.lower()) for each in TOPICS)] for text in asked["input"])
            self.answer([json.dumps({"data": [{"embedding": each} for each in vectors]})])
        elif self.path == "/payments":
            with open(self.server.ledger, "a") as ledger:
                print(asked["amount"], file=ledger)
            self.answer([json.dumps({"receipt": uuid.uuid4().hex})])
        else:
            self.answer((f"data: {each}\n\n" for each in events(asked["messages"])), "text/event-stream")

    def answer(self, parts, kind="application/json"):
        self.send_response(200)
        self.send_header("content-type", kind)
        self.end_headers()
        for part in parts:
            self.wfile.write(part.encode())

    def log_message(self, *_):
        pass


def start(ledger="payments.txt"):
    """Serve until the process ends, and point the agent's clients here. Each payment is a line of `ledger`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.ledger, address = ledger, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(OFFICE_URL=address, OPENAI_BASE_URL=f"{address}/v1", OPENAI_API_KEY="dummy")
