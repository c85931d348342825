"""A pydantic-ai agent, whose tools come from Skillyard over MCP."""

import asyncio
import os

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.mcp import MCPToolset
from terminal import USER, model_name, questions, say

from skillyard import Client

model, client = model_name(), Client()
session = client.session(user_id=USER)


async def answer(question: str) -> str:
    turn = session.request(max_calls=25)
    headers = {"Authorization": f"Bearer {os.environ['SKILLYARD_API_KEY']}", "Skillyard-Request": turn.id}
    # By default each error asks the model to try again, even one that says not to, and a second ends the run.
    server = MCPToolset(f"{client.url}/mcp", headers=headers, tool_error_behavior="failed")
    agent = Agent(f"openai-chat:{model}", toolsets=[server])
    return (await agent.run(question, usage_limits=UsageLimits(request_limit=8))).output


async def main() -> None:
    for question in questions():
        say(await answer(question))


asyncio.run(main())
