"""A chat on the Anthropic SDK, whose tools run on Skillyard."""

from typing import Any

from anthropic import Anthropic
from approvals import run_with_approvals
from terminal import USER, model_name, questions, say

from skillyard import Client

MAX_CALLS = 25  # in one turn, the calls that skills make included
MAX_REPLIES = 8  # a spent budget stops the tools, and this stops the model

model, llm, client = model_name(), Anthropic(), Client()
session = client.session(user_id=USER)
tools = session.tools("anthropic")
messages: list[Any] = []


def answer(question: str) -> str:
    turn = session.request(max_calls=MAX_CALLS)
    messages.append({"role": "user", "content": question})
    for _ in range(MAX_REPLIES):
        reply = llm.messages.create(model=model, max_tokens=4096, messages=messages, tools=tools)
        results = run_with_approvals(client, turn, reply)
        if reply.content:  # the API refuses an empty message
            messages.extend([{"role": "assistant", "content": reply.content}, *results])
        if not results:
            return "".join(block.text for block in reply.content if block.type == "text")
    return f"Stopped after {MAX_REPLIES} replies without an answer."


for question in questions():
    say(answer(question))
