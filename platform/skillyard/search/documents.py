"""The text by which a skill is found."""

from collections import defaultdict
from itertools import islice

from skillyard.manifest.model import Manifest
from skillyard.manifest.schemas.nodes import Node
from skillyard.search import prose
from skillyard.search.terms import spaced, terms

# Stored vectors are keyed by this. Raise it whenever `passages` or their weights change.
RECIPE = 1

_FIELD_CHARACTERS = 8_000
_PASSAGE_CHARACTERS = 1_000
_SCHEMA_PARTS = 500
_EMBEDDED_EXAMPLES = 20


class SearchDocument:
    def __init__(self, manifest: Manifest) -> None:
        parts = list(islice(Node(manifest.input_schema).reach(Node.inner), _SCHEMA_PARTS))
        notes = (part.keywords.get("description") for part in parts)
        choices = (choice for part in parts for choice in part.choices or ())
        self.name = spaced(manifest.name)
        self.description = prose.without_exclusions(manifest.description[:_FIELD_CHARACTERS])
        self.examples = manifest.examples
        self.category = manifest.category or ""
        self.parameters = " ".join(name for part in parts for name in part.properties)
        self.parameter_notes = " ".join(note for note in notes if isinstance(note, str))
        self.choices = " ".join(choice for choice in choices if isinstance(choice, str))

    def term_weights(self) -> dict[str, float]:
        """How often each term occurs, counting more where it says more about the skill's purpose."""
        weights: defaultdict[str, float] = defaultdict(float)
        for text, weight in (
            (self.name, 2.0),
            (self.description, 1.0),
            (self.category, 1.0),
            (self.choices, 0.7),
            (" ".join(self.examples), 0.4),
            (self.parameters, 0.5),
            (self.parameter_notes, 0.4),
        ):
            for term in terms(text[:_FIELD_CHARACTERS]):
                weights[term] += weight
        return weights

    def passages(self) -> list[tuple[str, float]]:
        """Texts whose vectors, added with these weights, make the skill's."""
        whole = f"{self.name}: {self.description} {self.parameter_notes} {self.choices}"
        examples = self.examples[:_EMBEDDED_EXAMPLES]
        weighted = [(whole, 1.0), (self.name, 0.25), *((example, 0.5) for example in examples)]
        return [(text[:_PASSAGE_CHARACTERS].strip(), weight) for text, weight in weighted]
