"""Turns a transcript, however it was saved, into who said which sentence."""

import html
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

Section = Literal["actions", "decisions", "other"]

_LABELS: dict[Section, str] = {
    "actions": r"actions?(?: items?)?|to-?dos?|next steps?|follow-ups?|待办(?:事项)?|行动项|下一步",
    "decisions": r"decisions?|decided|agreed|决定|决议|结论",
    "other": r"date|time|title|subject|location|attendees|participants|present|agenda|notes?|summary"
    r"|discussion|日期|时间|地点|主题|议题|议程|参会人员?|备注",
}
_STAMP = r"(?:\d{4}[-/]\d\d[-/]\d\d[ T])?\d{1,2}:\d\d(?::\d\d)?(?:[.,]\d{1,3})?(?: ?[AaPp][Mm])?"
_BRACKETED = rf"[\[(（【]{_STAMP}(?: ?[-–] ?{_STAMP})?[\])）】]"
_NAME = r"[^\W\d_][\w.'’·-]{0,24}(?:,? [^\W_a-z][\w.'’-]{0,24}){0,3}"
_SPEAKER = re.compile(
    rf"(?:{_STAMP} (?:[-–|] )?)?(?P<name>{_NAME})(?: ?[(（\[][^)）\]]{{1,40}}[)）\]])?(?: {_STAMP})?"
    r" ?(?:：|:(?!//)(?!(?<=\d:)\d\d)) ?"
)
_SPEAKER_ABOVE = re.compile(rf"(?P<name>{_NAME}) (?:{_STAMP}|{_BRACKETED})")
_NOT_A_NAME = re.compile(
    r"(?i:day|tomorrow|tonight)$|[今明后]天|周[一二三四五六日]|[上下]午|[我的了]|[\u4e00-\u9fff]{7}"
)
_BULLET = re.compile(r"(?:[-*+–>]+ |[•·▪◦●] ?|\d{1,3}[.)] |\d{1,3}、)(?:\[ \] )?")
_LEADING_STAMP = re.compile(rf"(?:{_BRACKETED}|\d{{1,2}}:\d\d:\d\d(?:[.,]\d+)?(?= |$)) ?")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff]")
_CUE_TIMING = re.compile(r"^ *[\d:.,]+ --> [\d:.,]+.*\n?", re.MULTILINE)
_UNFINISHED = re.compile(r"(?:[,，、]|\b(?:by|on|at|to|the|an?|and|for|with|of|next|this|before|will))$")
_SENTENCE_END = re.compile(r"(?<=[。！？；])|(?<=[.!?;]) (?![a-z])|(?<=[!?;]) |(?<=[!?;])(?=[\u4e00-\u9fff])")
_ABBREVIATION = re.compile(r"\b(?:Mrs?|Ms|Dr|Prof|vs|e\.g|i\.e|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\.$")
_MERIDIEM_THEN_DAY = re.compile(r"[ap]\.m\. (?:\w+day\b|[A-Z]{2,4}\b)")


@dataclass(frozen=True)
class Sentence:
    speaker: str | None
    text: str
    section: Section | None = None


def read_sentences(transcript: str) -> list[Sentence]:
    text = "\n".join(unicodedata.normalize("NFC", transcript).splitlines())
    text = _INVISIBLE.sub("", text)
    captions = bool(_CUE_TIMING.search(text))
    lines = _caption_lines(text) if captions else text.split("\n")
    # Captions break anywhere, so where they have punctuation only that ends a sentence.
    flowing = captions and any(line.endswith((".", "。")) for line in lines)
    turns: list[tuple[Sentence, list[str]]] = []
    for line, fresh in _attributed(lines):
        if turns and not fresh and _continues(*turns[-1], line, flowing):
            turns[-1][1].append(line.text)
        else:
            turns.append((line, [line.text]))
    return [replace(turn, text=sentence) for turn, parts in turns for sentence in _split(_join(parts))]


def _caption_lines(text: str) -> list[str]:
    lines = []
    for block in re.split(r"\n[ \t]*\n", text):
        # What comes before a cue's timing is its number, and a block with no timing is a header or a note.
        for cue in _CUE_TIMING.split(block)[1:]:
            voiced = re.sub(r"<v(?:\.[\w.]+)? ([^<>]{1,80})>", r"\1: ", cue)
            lines += html.unescape(re.sub(r"</?[\w.:]+(?: [^<>]{0,80})?>", "", voiced)).strip().split("\n")
    return lines


def _attributed(lines: list[str]) -> Iterator[tuple[Sentence, bool]]:
    """Each line with its speaker and section, and whether it starts a point of its own."""
    speaker: str | None = None
    section: Section | None = None
    for raw in lines:
        line = " ".join(raw.replace("**", "").split())
        bullet = _BULLET.match(line)
        line = line[bullet.end() :] if bullet else line
        line = line[stamp.end() :] if (stamp := _LEADING_STAMP.match(line)) else line
        heading = _label(line.strip("#:： "))
        label, text = _take_label(line)
        if heading or line.startswith("#"):
            speaker, section = None, heading if heading != "other" else None
        elif label:
            yield Sentence(None, text, label), True
        elif (above := _SPEAKER_ABOVE.fullmatch(line)) and not _NOT_A_NAME.search(above["name"]):
            speaker, section = above["name"], None
        elif (named := _SPEAKER.match(line)) and not _NOT_A_NAME.search(named["name"]):
            speaker = named["name"]
            label, text = _take_label(line[named.end() :])
            if text:
                yield Sentence(speaker, text, label or section), bool(label or section)
        elif line:
            speaker = None if section else speaker
            yield Sentence(speaker, line, section), bool(bullet)


def _label(text: str) -> Section | None:
    return next((name for name, words in _LABELS.items() if re.fullmatch(words, text, re.IGNORECASE)), None)


def _take_label(line: str) -> tuple[Section | None, str]:
    head, *rest = re.split(r" ?[:：] ?", line, maxsplit=1)
    label = _label(head) if rest else None
    return label, rest[0] if label else line


def _continues(turn: Sentence, parts: list[str], line: Sentence, flowing: bool) -> bool:
    if (turn.speaker, turn.section) != (line.speaker, line.section):
        return False
    return flowing or bool(re.match(r"[a-z]", line.text) or _UNFINISHED.search(parts[-1]))


def _join(parts: list[str]) -> str:
    # Chinese has no spaces between words, so a line break is not one either.
    return re.sub(r"(?<=[\u3000-\uffef])\n|\n(?=[\u3000-\uffef])", "", "\n".join(parts)).replace("\n", " ")


def _split(text: str) -> Iterator[str]:
    start = 0
    for end in _SENTENCE_END.finditer(text):
        at = end.start()
        if _ABBREVIATION.search(text, max(at - 6, 0), at) or _MERIDIEM_THEN_DAY.match(text, max(at - 4, 0)):
            continue
        if sentence := text[start:at].strip():
            yield sentence
        start = end.end()
    if rest := text[start:].strip():
        yield rest
