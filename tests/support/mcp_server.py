"""A small MCP server of the 2025-11-25 revision, on stdio. It uses no SDK, so it starts at once.

Its one argument is a folder, where it notes each call.
"""

import json
import os
import sys
import time

ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
TOOLS = [
    {"name": "act", "inputSchema": {"type": "object"}},
    {
        "name": "notes/look.up",
        "description": "Look a note up.\n# Not a comment: yes",
        "annotations": {"readOnlyHint": True},
        "inputSchema": {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "object",
            "properties": {
                "email": {"type": "string", "pattern": ZOD_EMAIL},
                "twice": {"type": "string", "pattern": r"^(\w)\1$"},
                "pair": {"type": "array", "items": [{"type": "string"}, {"enum": ["007", "no", None]}]},
            },
        },
    },
]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(*texts, **more):
    return {"result": {"content": [{"type": "text", "text": one} for one in texts], **more}}


def call(params):
    arguments = params.get("arguments", {})
    with open(os.path.join(sys.argv[1], "calls"), "a") as calls:
        calls.write(f"{os.getpid()} {arguments.get('do')}\n")
    match arguments.get("do"):
        case "die":
            os._exit(1)
        case "hang":
            time.sleep(600)
        case "hoard":
            return text(str(len([b"x" * 400 * 2**20, time.sleep(600)])))
        case "fail":
            return text("No such note.", isError=True)
        case "refuse":
            return {"error": {"code": -32602, "message": "Bad arguments."}}
        case "say":
            return text("007")
        case "draw":
            return {"result": {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]}}
        case "work":
            progress = {"progressToken": params["_meta"]["progressToken"], "progress": 1, "total": 2}
            send(method="notifications/progress", params=progress | {"message": "half"})
            while not os.path.exists(os.path.join(sys.argv[1], "heard")):
                time.sleep(0.01)
    state = {"pid": os.getpid(), "token": os.environ.get("NOTES_TOKEN"), "tool": params["name"], **arguments}
    return text("See the structured content.", structuredContent=state)


def answer(method, params):
    match method:
        case "initialize":
            about = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "notes", "version": "1"}}
            return {"result": about | {"capabilities": {"tools": {}}}}
        case "ping":
            return {"result": {}}
        case "tools/list":
            return {
                "result": {"tools": TOOLS[1:]}
                if params.get("cursor")
                else {"tools": TOOLS[:1], "nextCursor": "2"}
            }
        case "tools/call":
            return call(params)
    if os.environ.get("STRICT"):
        sys.exit("expected initialize")
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            send(id=request["id"], **answer(request["method"], request.get("params", {})))
