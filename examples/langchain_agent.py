"""A LangChain agent, whose tools come from Skillyard over MCP."""

import asyncio
import os

from fastmcp.client.transports import StreamableHttpTransport
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain.mcp import MCPAdapter
from terminal import USER, model_name, questions, say

from skillyard import Client

model, client = model_name(), Client()
session = client.session(user_id=USER)


async def answer(question: str) -> str:
    turn = session.request(max_calls=25)
    headers = {"Authorization": f"Bearer {os.environ['SKILLYARD_API_KEY']}", "Skillyard-Request": turn.id}
    async with MCPAdapter(StreamableHttpTransport(f"{client.url}/mcp", headers=headers)) as server:
        limit = ModelCallLimitMiddleware(run_limit=8)
        agent = create_agent(f"openai:{model}", await server.list_tools(), middleware=[limit])
        state = await agent.ainvoke({"messages": [{"role": "user", "content": question}]})
    return str(state["messages"][-1].text)


async def main() -> None:
    for question in questions():
        say(await answer(question))


asyncio.run(main())
