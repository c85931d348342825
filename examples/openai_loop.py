"""A chat on the OpenAI SDK, or any server compatible with it, whose tools run on Skillyard."""

from typing import Any

from approvals import run_with_approvals
from openai import OpenAI
from terminal import USER, model_name, questions, say

from skillyard import Client

MAX_CALLS = 25  # in one turn, the calls that skills make included
MAX_REPLIES = 8  # a spent budget stops the tools, and this stops the model

model, llm, client = model_name(), OpenAI(), Client()
session = client.session(user_id=USER)
tools = session.tools("openai")
messages: list[Any] = []


def answer(question: str) -> str:
    turn = session.request(max_calls=MAX_CALLS)
    messages.append({"role": "user", "content": question})
    for _ in range(MAX_REPLIES):
        reply = llm.chat.completions.create(model=model, messages=messages, tools=tools)
        message = reply.choices[0].message
        results = run_with_approvals(client, turn, reply)
        messages.extend([message, *results])
        if not results:
            return message.content or message.refusal or ""
    return f"Stopped after {MAX_REPLIES} replies without an answer."


for question in questions():
    say(answer(question))
