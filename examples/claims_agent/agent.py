"""An insurer's assistant: a LangGraph agent with memory, retrieval, parallel tool calls and a tool that pays.

It talks to whatever OPENAI_BASE_URL names. `python chat.py` runs it against a scripted stand-in on loopback.
"""

import os
from pathlib import Path

import httpx
from langchain_core.messages import AIMessageChunk
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import tracebench

PROMPT = "You settle claims. Pay only what the handbook covers.\n\nHandbook:\n{passages}"

embeddings = OpenAIEmbeddings(check_embedding_ctx_length=False)
passages = Path(__file__).with_name("handbook.txt").read_text().splitlines()
retriever = InMemoryVectorStore.from_texts(passages, embeddings).as_retriever(search_kwargs={"k": 1})
office = httpx.Client(base_url=os.environ["OFFICE_URL"])


@tool
def look_up_policy(customer: str) -> dict:
    """The customer's cover and excess."""
    return office.get("/policies", params={"customer": customer}).json()


@tool
def earlier_claims(customer: str) -> list:
    """The customer's claims of the last three years."""
    return office.get("/claims", params={"customer": customer}).json()


@tool
def pay(customer: str, amount: int) -> dict:
    """Pay a claim into the customer's account."""
    return office.post("/payments", json={"customer": customer, "amount": amount}).json()


TOOLS = [look_up_policy, earlier_claims, pay]
assistant = ChatOpenAI(model="gpt-4o").bind_tools(TOOLS)


def think(state: MessagesState):
    found = retriever.invoke(state["messages"][0].content)
    prompt = PROMPT.format(passages="\n".join(each.page_content for each in found))
    return {"messages": [assistant.invoke([("system", prompt), *state["messages"]])]}


builder = StateGraph(MessagesState)
builder.add_node("think", think)
builder.add_node("tools", ToolNode(TOOLS))
builder.add_edge(START, "think")
builder.add_conditional_edges("think", tools_condition)
builder.add_edge("tools", "think")
graph = builder.compile(checkpointer=InMemorySaver())


@tracebench.decision(subject="customer")
def reply(customer, message):
    """One turn of a conversation, word by word."""
    asked = {"messages": [("user", f"{customer}: {message}")]}
    for chunk, _ in graph.stream(asked, {"configurable": {"thread_id": customer}}, stream_mode="messages"):
        if isinstance(chunk, AIMessageChunk) and chunk.content:
            yield chunk.content
