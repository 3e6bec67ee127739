"""LangChain's tools and retrievers, and LangGraph's memory. The corpus has a whole agent."""

from pathlib import Path


def test_an_async_graph_replays_each_turn_alone_across_an_interrupt(ran):
    job = ran(
        """
        import asyncio, os, tracebench
        from langchain_core.documents import Document
        from langchain_core.messages import AIMessage
        from langchain_core.retrievers import BaseRetriever
        from langchain_core.tools import BaseTool, tool
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode
        from langgraph.store.memory import InMemoryStore
        from langgraph.types import Command, interrupt

        class Handbook(BaseRetriever):
            def _get_relevant_documents(self, query, *, run_manager):
                return [Document(os.urandom(4).hex())]

        class Check(BaseTool):
            name: str = "check"
            description: str = "Check."
            def _run(self, amount: int):
                return os.urandom(4).hex()

        @tool
        async def pay(amount: int) -> str:
            "Pay."
            if interrupt("sure?") == "yes":
                with open(os.environ["WORLD"] + "/payments", "a") as payments:
                    payments.write("paid")
            return os.urandom(4).hex()

        handbook = Handbook()

        async def think(state, *, store):
            [found] = await handbook.ainvoke("rules")
            visits = await store.aget(("visits",), "all")
            await store.aput(("visits",), "all", {"n": visits.value["n"] + 1 if visits else 1})
            calls = [{"name": name, "args": {"amount": 5}, "id": name} for name in ("check", "pay")]
            return {"messages": [AIMessage(f"{found.page_content} {visits and visits.value}", tool_calls=calls)]}

        builder = StateGraph(MessagesState).add_node(think).add_node(ToolNode([Check(), pay]))
        graph = builder.add_edge(START, "think").add_edge("think", "tools").compile(InMemorySaver(), store=InMemoryStore())

        @tracebench.decision(subject="who")
        async def turn(who, text):
            asked = Command(resume=text) if text == "yes" else {"messages": [text]}
            found = await graph.ainvoke(asked, {"configurable": {"thread_id": who}})
            return found["messages"], [each.value for each in found.get("__interrupt__", ())]

        async def talk():
            for text in ("hello", "yes"):
                for who in os.environ["WHO"].split():
                    await turn(who, text)

        asyncio.run(talk())
    """,
        environment={"WHO": "ann-81 bob-82"},
    )
    assert [each[1] for each in job.answers()] == [["sure?"], ["sure?"], [], []]
    job.assert_exact(4)
    job.cli.json("erase", "--subject", "ann-81")
    assert job.replayed("--decision", job.shown("--subject", "bob-82")[1]["id"])["counts"] == {"exact": 1}
    assert Path("payments").read_text() == "paid" * 2 and not job.holds("ann-81")
    assert "stand for the index" in str(job.audit()["components"]["index"])
