"""The `${...}` parser, on seeded random text."""

from hypothesis import given, settings
from hypothesis import strategies as st

from skillyard.errors import Invalid
from skillyard.manifest.placeholders import TextTemplate

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
PIECES = ["$", "{", "}", "${", "$${", "${args.a}", "${ secrets.B }", "args.a", " ", "\n", "\\", "\0", "好"]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def by_the_manual(text):
    """The literals and names, read a character at a time; None if a placeholder is not closed."""
    literals, names = [""], []
    while text:
        if text.startswith("$${"):
            literals[-1], text = literals[-1] + "${", text[3:]
        elif text.startswith("${"):
            name, closed, text = text[2:].partition("}")
            if not closed or "{" in name:
                return None
            literals, names = [*literals, ""], [*names, name.strip()]
        else:
            literals[-1], text = literals[-1] + text[0], text[1:]
    return literals, names


@seeded
@given(texts)
def test_any_text_is_split_as_the_manual_says_or_refused(text):
    try:
        template = TextTemplate(text)
    except Invalid as error:
        assert by_the_manual(text) is None and "is not closed" in str(error)
    else:
        assert (template.literals, template.names) == by_the_manual(text)


@seeded
@given(texts)
def test_any_text_can_be_escaped(text):
    assert TextTemplate(text.replace("${", "$${")).text({}) == text


@seeded
@given(texts, texts)
def test_a_value_is_never_read_as_a_template(first, second):
    values = {"args.a": first, "args.b": second, "secrets.B": "hidden"}
    assert TextTemplate("<${args.a}${args.b}>").text(values) == f"<{first}{second}>"
