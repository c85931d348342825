from skillyard.cli.terminal import draw, visible
from skillyard.cli.trees import draw_request


def node(identifier, parent=None, **fields):
    return {
        "id": identifier,
        "parent_id": parent,
        "depth": 2 if parent else 1,
        "skill": identifier,
        "version": "1.0.0",
        "status": "succeeded",
        "error": None,
        "attempts": 1,
        "stale": False,
        "created_at": "2030-01-02T03:04:05Z",
        "started_at": "2030-01-02T03:04:05Z",
        "finished_at": "2030-01-02T03:04:05.0125Z",
    } | fields


def test_a_tree_marks_stale_cached_retried_and_running_calls(capsys):
    calls = [
        node("weather", "trip", stale=True, attempts=3),
        node("rates", "trip", cached=True, started_at=None),
        node(
            "trip", status="running", finished_at=None, progress={"done": 0, "total": 2, "message": "[b]go"}
        ),
    ]
    draw(draw_request({"id": "r", "calls_used": 3, "max_calls": 5, "max_depth": 3, "calls": calls}))
    assert capsys.readouterr().out.splitlines() == [
        "request r  3 of 5 calls, depth limit 3",
        "└── trip 1.0.0  running  0/2 [b]go",
        "    ├── weather 1.0.0  succeeded stale  12.5 ms  3 attempts",
        "    └── rates 1.0.0  succeeded cached",
    ]


def test_ordinary_text_is_printed_unchanged_and_invisible_text_is_shown():
    ordinary = "会议\u3000👩\u200d💻 café\n\tx"
    assert visible(ordinary) == ordinary
    assert visible("a\u200b\U000e0041\x7f\ud800") == r"a\u200b\udb40\udc41\u007f\ud800"
