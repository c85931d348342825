"""Finds which writing systems a model understands, by testing it on pairs of related sentences.

An endpoint has no model card, and a tokenizer's vocabulary covers more than its model understands.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from skillyard.search import prose
from skillyard.search.lexical import Scores
from skillyard.search.terms import ALPHABETS, HAN, KANA_AND_HANGUL, LATIN

# One match is about a word.
_WORDS = {
    "latin": re.compile(f"[{LATIN}]+"),
    "han": re.compile(f"[{HAN}]{{1,2}}"),
    "other": re.compile(f"[{KANA_AND_HANGUL}]{{1,2}}|[{ALPHABETS}]{{1,8}}"),
}
# The two halves of a pair mean much the same and share no word or character, so only understanding pairs them.
_PAIRS = {
    "latin": [
        ("Will it rain tomorrow?", "weather forecast"),
        ("I am hungry", "order food from a restaurant"),
        ("My head hurts", "see a doctor"),
        ("Play me a song", "listen to music"),
        ("I must fly to Rome", "book airline tickets"),
        ("How are my shares doing?", "stock market prices"),
        ("Who won the match?", "football scores"),
        ("My laptop crashed", "computer repair"),
    ],
    "han": [
        ("会下雨吗", "天气预报"),
        ("肚子饿了想吃饭", "餐厅美食"),
        ("头疼发烧", "去医院看病"),
        ("唱一首歌", "播放音乐"),
        ("坐飞机", "预订航班"),
        ("股票涨跌", "证券市场行情"),
        ("足球比赛", "体育运动"),
        ("老师上课", "学校教育"),
    ],
    "other": [
        ("Завтра будет дождь?", "weather forecast"),
        ("أنا جائع وأريد الطعام", "order food from a restaurant"),
        ("머리가 아파서 병원에 가요", "see a doctor"),
        ("おんがくをききたい", "listen to music"),
        ("मुझे हवाई जहाज़ का टिकट चाहिए", "book airline tickets"),
        ("Цены на акции растут", "stock market prices"),
        ("ผลการแข่งขันฟุตบอล", "football scores"),
        ("Ο υπολογιστής μου χάλασε", "computer repair"),
    ],
}
_PASS_MARK = 6
# How much closer the default model puts the halves of a Latin pair than those of different pairs.
_USUAL_SPREAD = 0.34
_READABLE_SHARE = 0.6


@dataclass(frozen=True)
class ScriptSupport:
    scripts: frozenset[str]
    scale: float

    def readable(self, text: str) -> str:
        """The sentences that are mostly in scripts that the model reads, without their words in other scripts."""
        foreign = [pattern for script, pattern in _WORDS.items() if script not in self.scripts]
        if not any(pattern.search(text) for pattern in foreign):
            return text
        kept = " ".join(one for one in prose.sentences(text) if self.share(one) >= _READABLE_SHARE)
        for pattern in foreign:
            kept = pattern.sub("", kept)
        return kept

    def reads(self, text: str) -> bool:
        return self.share(text) >= _READABLE_SHARE

    def share(self, text: str) -> float:
        counts = {script: len(pattern.findall(text)) for script, pattern in _WORDS.items()}
        return sum(counts[script] for script in self.scripts) / max(sum(counts.values()), 1)


async def probe(embed: Callable[[list[str]], Awaitable[Scores]]) -> ScriptSupport:
    spreads = {}
    for script, pairs in _PAIRS.items():
        vectors = await embed([text for pair in pairs for text in pair])
        cosines = np.vecdot(vectors[0::2, None], vectors[None, 1::2])
        if np.count_nonzero(cosines.argmax(axis=1) == np.arange(len(pairs))) >= _PASS_MARK:
            spreads[script] = float(
                cosines.diagonal().mean() - cosines[~np.eye(len(pairs), dtype=bool)].mean()
            )
    spread = next(iter(spreads.values()), _USUAL_SPREAD)
    return ScriptSupport(frozenset(spreads), _USUAL_SPREAD / max(spread, 0.02))
