"""The words that tell a promise, a request or a decision from the rest of the talk.

`names` is a pattern for the speakers' names, and `timed` says whether the sentence names a day or a time.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from lib.transcript import Sentence

_NAME = r"(?-i:[A-ZÀ-Þ][^\W\d_]+(?:[ -][A-ZÀ-Þ][^\W\d_]+)?)"
_NOT_A_PERSON = re.compile(
    r"(?:it|this|that|th[eo]se|there|they|he|she|we|you|wh\w{1,3}|the|(?:some|every|no|any)(?:one|body|thing)|ok(?:ay)?"
    r"|so|and|but|then|also|yes|no|well|great|thanks|now|next|need|back|welcome|tomorrow|today|\w+day|\w{4,}ing)\b",
    re.IGNORECASE,
)
_WILL = (
    r"(?:['’]ll| will| shall| needs? to| ha(?:ve|s) to| must| should|(?:['’](?:m|re)| am| is| are) going to)"
)
_PROMISE = re.compile(rf"\bI(?:{_WILL}| can(?= take| do| handle| have| get| send))\b|\bI own\b", re.I)
_TOGETHER = re.compile(rf"\blet(?:['’]s| us)\b|\b(?:we|someone|somebody){_WILL}\b|\b(?:can|shall) we\b", re.I)
_REQUEST = re.compile(
    rf"(?:@?(?P<owner>{_NAME}),? )?\b"
    r"(?:(?:can|could|would) you(?: please)?|please|(?:remember|make sure|don['’]t forget) to)\b",
    re.I,
)
_THIRD_PERSON = re.compile(rf"@?\b(?P<owner>{_NAME}(?: and {_NAME})?)(?:{_WILL}\b|(?= owns\b))")
_NOTED = re.compile(rf"@?(?P<owner>{_NAME}|[\u4e00-\u9fff]{{2,3}}(?=：))(?: to\b| ?[:：–-] ?)")
_CHINESE_ASSIGNED = re.compile(
    r"(?:^|(?<=[，,])|由|请|麻烦)(?!我|你|谁|大家|这|那)(?P<owner>[\u4e00-\u9fff]{2,3}?)[，,]?你?来?(?=负责|跟进)"
    r"|(?:(?<![申邀])请|麻烦)(?P<asked>[小老][\u4e00-\u9fff])"
)
# Someone who never spoke is known by a nickname or a common surname, straight before the date.
_CHINESE_SUBJECT = re.compile(
    r"^(?:[^，,]{1,3}[，,]|那么?|所以)?(?:我们|咱们|大家)|(?<![给跟和])(?P<me>我)(?!们)"
    r"|^(?P<name>[小老王李张刘陈杨黄赵吴徐孙胡朱郭林罗郑梁宋唐韩冯邓曹][\u4e00-\u9fff]{1,2}?)"
    r"[，,]?你?(?=[在下本这今明后周\d])"
)
_CHINESE_PROMISE = re.compile(r"我(?:来|会(?!议)|去|将|要|(?=负责|跟进))")
_CHINESE_VERB = re.compile(
    r"完成|提交|发|整理|准备|更新|确认|安排|联系|修|写|交|给|跟进|负责|处理|上线|检查|测试|做|出|订"
)
MEETING = re.compile(
    r"\b(?:meet(?:ing)?|sync|catch up|call|demo|retro|workshop|kick-?off|(?:a|the|our) (?:\w+ )?review)\b"
    r"|开.{0,8}会|会议|[例周]会|评审|复盘|碰|讨论|演示|见面|同步",
    re.IGNORECASE,
)
_DECISION = re.compile(
    r"\bwe(?:['’]ve| have)? (?:all )?(?:decided|agreed)\b|(?<![没未再来])决定(?!权)|一致同意", re.I
)
_NO_TASK = re.compile(
    r" ?(?:not|never|be (?:out|away|off|on|honest|brief|fine|late)|see(?! (?:if|to|about))|admit|say"
    r"|hear|think|(?:get started|start|begin|move on|wrap up|go ahead|do (?:it|that))\W*$)\b",
    re.IGNORECASE,
)
_CHINESE_NO_TASK = re.compile(
    r"不(?:用|会|能|再|需要|要|开|了)|没(?:法|空|办法)|取消|已经|[昨前]天|觉得|认为|请假|休假"
)
_SCHEDULED = re.compile(r"\b(?:is|will be|scheduled|moved|set|booked)\b|\d|[开定改约点]", re.IGNORECASE)
_STATE = re.compile(r" be (?!\w+ing\b)")
_PAST = re.compile(r"\b(?:was|were|had|went|cancell?ed|can['’]t|cannot|won['’]t|not|no)\b", re.IGNORECASE)
_NEXT_CLAUSE = rf",? (?:and|but|while) (?=(?:I|we|{_NAME}){_WILL}\b)|, (?=(?:I|{_NAME}){_WILL}\b)"


@dataclass(frozen=True)
class Cue:
    """Whose task it is, and where in the sentence the task itself lies."""

    owner: str | None
    start: int
    end: int | None = None


def find_cue(clause: Sentence, timed: bool, names: str) -> Cue | None:
    text = clause.text
    cue = _english_cue(clause, timed) or _chinese_cue(clause, timed, names)
    if cue and not _NO_TASK.match(text, cue.start):
        return cue
    if clause.section == "actions":
        noted = _NOTED.match(text)
        if noted and not _NOT_A_PERSON.match(noted["owner"]):
            return Cue(noted["owner"], noted.end())
        mention = re.search(r"(?<!\S)@(\w+)", text)
        return Cue(mention[1] if mention else clause.speaker, 0)
    scheduled = MEETING.search(text) and (not clause.speaker or _SCHEDULED.search(text))
    announced = timed and (scheduled or re.search(r"\b(?:due|deadline)\b(?! to)|截止", text))
    doubted = cue or _asks(text) or _PAST.search(text) or _CHINESE_NO_TASK.search(text)
    return Cue(None, 0) if announced and not doubted else None


def _english_cue(clause: Sentence, timed: bool) -> Cue | None:
    text = clause.text
    if match := _REQUEST.search(text):
        after = re.search(rf", (?P<owner>{_NAME})[?.]?$", text)
        owner = match["owner"] or (after["owner"] if after else None)
        owner = None if owner and _NOT_A_PERSON.match(owner) else owner
        if owner or timed:
            return Cue(owner, match.end(), after.start() if after and after["owner"] == owner else None)
    if not _asks(text):
        if match := _PROMISE.search(text) or (re.search(r"\b[Ll]et me\b", text) if timed else None):
            return Cue(clause.speaker, match.end())
        noted = _NOTED.match(text) if timed and not clause.speaker else None
        for match in [*_THIRD_PERSON.finditer(text), *filter(None, [noted])]:
            if not _NOT_A_PERSON.match(match["owner"]) and not _STATE.match(text, match.end()):
                return Cue(match["owner"], match.end())
    match = _TOGETHER.search(text)
    # "Let's look at the numbers" is the meeting itself going on.
    if match and (timed or re.search("need|must|ha(?:ve|s) to", match[0])):
        return Cue(None, match.end())
    return None


def _chinese_cue(clause: Sentence, timed: bool, names: str) -> Cue | None:
    text = clause.text
    if _CHINESE_NO_TASK.search(text) or not re.search(r"[\u4e00-\u9fff]", text):
        return None
    acts = timed and _CHINESE_VERB.search(text)
    named = re.search(rf"(?:^|[，,由]|(?P<asks>请|麻烦))(?P<owner>{names})[，,]?(?P<you>请?你|请)?来?", text)
    if named and (acts or named["asks"] or text.startswith(("负责", "跟进"), named.end())):
        return Cue(named["owner"], named.end())
    if _asks(text):
        return None
    if match := _CHINESE_PROMISE.search(text):
        return Cue(clause.speaker, match.end()) if timed or _CHINESE_VERB.search(text) else None
    if match := _CHINESE_ASSIGNED.search(text):
        return Cue(match["owner"] or match["asked"], match.end())
    if (acts or (timed and MEETING.search(text))) and (match := _CHINESE_SUBJECT.search(text)):
        return Cue(clause.speaker if match["me"] else match["name"], match.end())
    return Cue(None, 0) if acts and re.search(r"前|请|需要|必须", text) else None


def _asks(text: str) -> bool:
    return text.endswith(("?", "？"))


def clauses(sentence: Sentence, names: str) -> Iterator[Sentence]:
    """Two people's tasks in one sentence are two items."""
    chinese = rf"[，,](?=(?:{names})(?![a-z ])|我(?!们)|.{{2,3}}负责)"
    parts = re.split(f"{_NEXT_CLAUSE}|{chinese}", sentence.text)
    # "By Friday, I'll send it" is one task: a part with no task of its own stays with the next.
    start = 0
    for index, part in enumerate(parts):
        end = sentence.text.index(part, start) + len(part)
        clause = Sentence(sentence.speaker, sentence.text[start:end], sentence.section)
        if index == len(parts) - 1:
            yield clause
        elif find_cue(clause, True, names):
            yield clause
            start = sentence.text.index(parts[index + 1], end)


def is_decision(sentence: Sentence) -> bool:
    return sentence.section == "decisions" or bool(
        _DECISION.search(sentence.text) and not _asks(sentence.text)
    )
