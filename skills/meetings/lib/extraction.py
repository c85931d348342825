"""Puts the sentences, the cues and the dates together into items and questions."""

import datetime as dt
import re
from zoneinfo import ZoneInfo

from lib.cues import MEETING, clauses, find_cue, is_decision
from lib.fields import MAX_ITEMS, ActionItem, Findings, Question
from lib.transcript import Sentence, read_sentences
from lib.when import When, find_when

from skillyard import SkillError

MAX_SENTENCE = 1000
MAX_SPEAKERS = 200


def extract(transcript: str, today: dt.date, zone: ZoneInfo) -> Findings:
    sentences = read_sentences(transcript)
    speakers = list(dict.fromkeys(sentence.speaker for sentence in sentences if sentence.speaker))
    found = Findings(speakers=speakers, items=[], decisions=[], questions=[])
    names = "|".join(map(re.escape, sorted(speakers[:MAX_SPEAKERS], key=len, reverse=True))) or "(?!)"
    for sentence in dict.fromkeys(sentences):
        _check_size(sentence, found)
        if is_decision(sentence):
            found.decisions.append(sentence.text)
        if sentence.section in (None, "actions"):
            for clause in clauses(sentence, names):
                _add_item(found, clause, find_when(clause.text, today, zone), names)
    return found


def _check_size(sentence: Sentence, found: Findings) -> None:
    if len(sentence.text) > MAX_SENTENCE:
        raise SkillError(
            f"transcript: the sentence “{sentence.text[:40]}…” runs past {MAX_SENTENCE} characters. "
            "The rules need sentences, so add punctuation."
        )
    if max(len(found.items), len(found.decisions), len(found.questions)) >= MAX_ITEMS:
        raise SkillError(f"transcript: it has more than {MAX_ITEMS} items. Send one meeting at a time.")


def _add_item(found: Findings, clause: Sentence, when: When, names: str) -> None:
    timed = bool(when.date or when.questions)
    cue = find_cue(clause, timed, names)
    if not cue or not (task := _task(clause.text[: cue.end], cue.start, when)):
        return
    found.items.append(
        ActionItem(
            task=task,
            owner=_full_name(cue.owner, found.speakers),
            date=when.date,
            at=when.at,
            minutes=when.minutes if when.at else None,
            deadline=when.deadline,
            quote=clause.text,
        )
    )
    questions = list(when.questions)
    if not (questions or when.at or when.deadline or cue.owner) and when.date and MEETING.search(task):
        questions.append(f"At what time on {when.date}?")
    found.questions += [Question(task=task, question=question) for question in questions]


def _task(text: str, start: int, when: When) -> str:
    """The sentence from its verb on, without the date that has been read from it."""
    # In "by Friday's demo" or "三点的评审" the date is part of a name.
    in_name = any(text.startswith(("'s", "’s", "的"), end) for _, end in when.spans)
    spans = [] if when.questions or in_name else when.spans
    kept = "".join(c for i, c in enumerate(text) if i >= start and not any(a <= i < b for a, b in spans))
    kept = re.sub(r" (?=[,.?])", "", " ".join(kept.split())).strip(" ,.!?;:，。！？；：")
    kept = re.sub(
        r"^(?:also|then|just) | (?:is|are|will be)(?: scheduled| set)?$|, please$|[吧吗]$", "", kept
    )
    return kept[:1].upper() + kept[1:]


def _full_name(owner: str | None, speakers: list[str]) -> str | None:
    matches = [speaker for speaker in speakers if speaker.split()[0] == owner]
    return matches[0] if len(matches) == 1 else owner
