"""An agent on the OpenAI Agents SDK, whose tools come from Skillyard over MCP."""

import asyncio
import os

from agents import Agent, Runner, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from terminal import USER, model_name, questions, say

from skillyard import Client

set_tracing_disabled(True)  # or the SDK uploads each run, with its arguments and results, to OpenAI

model, client = model_name(), Client()
session = client.session(user_id=USER)


async def answer(question: str) -> str:
    turn = session.request(max_calls=25)
    headers = {"Authorization": f"Bearer {os.environ['SKILLYARD_API_KEY']}", "Skillyard-Request": turn.id}
    # The SDK gives up after 5 s by default, and Skillyard holds a call for up to 50.
    async with MCPServerStreamableHttp(
        {"url": f"{client.url}/mcp", "headers": headers}, client_session_timeout_seconds=60
    ) as server:
        agent = Agent(name="assistant", model=model, mcp_servers=[server])
        return str((await Runner.run(agent, question, max_turns=8)).final_output)


async def main() -> None:
    for question in questions():
        say(await answer(question))


asyncio.run(main())
