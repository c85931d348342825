"""Small numbers as they are written in dates and times: 3, three, 三, 二十五."""

_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_DIGITS = {character: value for value, character in enumerate("零一二三四五六七八九")} | {"两": 2}

ENGLISH = rf"(?:\d{{1,2}}|{'|'.join(_WORDS[1:])})"
CHINESE = (
    r"(?<![\d零一二两三四五六七八九十])"
    r"(?:\d{1,2}|[二三四五]?十[一二三四五六七八九]?|零?[零一二两三四五六七八九])"
)


def number(text: str) -> int:
    text = text.lower()
    if text.isdecimal():
        return int(text)
    if text in ("a", *_WORDS):
        return 1 if text == "a" else _WORDS.index(text)
    tens, ten, units = text.partition("十")
    return _DIGITS.get(tens, 1) * 10 + _DIGITS.get(units, 0) if ten else _DIGITS[text[-1]]
