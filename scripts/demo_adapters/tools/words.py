"""The model-written tables behind the conversations, and the values that fill them in."""

import csv
import random
import re
import string
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
HELD_OUT_EVERY = 6
INTEGER_RANGES = {"small": (1, 60), "int": (2, 9999), "big": (1000, 9999999), "year": (1850, 2030)}

Row = dict[str, str]
Schema = dict[str, Any]


class Value(NamedTuple):
    data: Any  # as a call has it
    spoken: str  # as a question has it


def read_table(path: Path) -> list[Row]:
    with path.open() as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def in_words(items: list[str]) -> str:
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} and {items[-1]}"


class Words:
    """Draws from the part of each table that is for training, or from the part that is held out.

    A value has a kind: `city` is a list in words.toml, `int` or `date` is made up, `=color` or `=a,b` is an enum,
    `[food]` is an array, and `on/off` is a boolean with the words for true and false.
    """

    def __init__(self, rng: random.Random, held_out: bool) -> None:
        self._rng = rng
        self._held_out = held_out
        self._tables = tomllib.loads((HERE / "words.toml").read_text())
        self.owners: dict[str, str] = self._tables["owners"]
        self.options = self._share(list(self._tables["options"].items()))
        self.lookups = self._share(read_table(HERE / "lookups.tsv"))
        self.actions = self._share(read_table(HERE / "actions.tsv"))
        self.fields = self._share(read_table(HERE / "fields.tsv"))
        facts = [(fact["question"], fact["answer"].split(". ")[0]) for fact in read_table(HERE.parent / "facts.tsv")]
        self.facts = self._share([(question, answer.rstrip(".") + ".") for question, answer in facts])
        self.small_talk = self._share(list(self._tables["small_talk"].items()))

    def one_of(self, alternatives: str) -> str:
        return self._rng.choice(alternatives.split("|"))

    def wording(self, name: str) -> str:
        wordings = re.split(r"\|\n?", self._tables["wordings"][name])
        return self._rng.choice(self._share(wordings) or wordings)

    def schema(self, kind: str) -> Schema:
        if kind.startswith("["):
            return {"type": "array", "items": self.schema(kind.strip("[]"))}
        if kind.startswith("="):
            members = kind[1:].split(",") if "," in kind else self._listed(kind[1:])
            return {"type": "string", "enum": self._rng.sample(members, min(3, len(members)))}
        if "/" in kind:
            return {"type": "boolean"}
        if kind in INTEGER_RANGES:
            return {"type": self._rng.choice(["integer", "integer", "number"])}
        return {"type": "number" if kind == "float" else "string"}

    def value(self, kind: str, schema: Schema) -> Value:
        if kind.startswith("["):
            items = [self.value(kind.strip("[]"), schema["items"]) for _ in range(self._rng.randint(2, 3))]
            return Value([item.data for item in items], in_words([item.spoken for item in items]))
        if "/" in kind:
            truth = self._rng.random() < 0.5
            yes, no = kind.split("/")
            return Value(truth, yes if truth else no)
        data = self._rng.choice(schema["enum"]) if "enum" in schema else self.scalar(kind)
        return Value(data, str(data))

    def scalar(self, kind: str) -> str | int | float:
        rng = self._rng
        if kind in INTEGER_RANGES:
            low, high = INTEGER_RANGES[kind]
            return int(low * (high / low) ** rng.random())  # Short numbers are as common as long ones.
        match kind:
            case "float":
                return round(rng.uniform(1, 200), rng.randint(1, 2))
            case "letter":
                return rng.choice(string.ascii_lowercase)
            case "ticker":
                return "".join(rng.choices(string.ascii_uppercase, k=rng.randint(3, 4)))
            case "code":
                letters = "".join(rng.choices(string.ascii_uppercase, k=rng.randint(1, 2)))
                return f"{letters}{rng.choice(['', '-'])}{self.scalar('int')}"
            case "time":
                return f"{rng.randint(1, 23)}:{rng.randrange(0, 60, 5):02}"
            case "date":
                day = rng.randint(1, 28)
                return rng.choice([f"{self.scalar('year')}-{rng.randint(1, 12):02}-{day:02}", f"May {day}", "Friday"])
            case "email":
                return f"{str(self.scalar('person')).lower().replace(' ', '.')}@example.com"
            case "file":
                return f"{self.scalar('word')}.{self.scalar('extension')}"
            case "sum":
                return f"{self.scalar('int')} {rng.choice('+-*/')} {self.scalar('int')}"
            case "duration":
                return f"{self.scalar('small')} {self.scalar('period')}"
            case "degrees":
                return f"{rng.randint(-9, 40)}{rng.choice(['°C', ' degrees', 'C', '°F', '', '.5'])}"
            case "sky":
                layout = self.one_of("{0}|{0}, {1}|{1} and {0}|{0} and {1}")
                return layout.format(self.scalar("condition"), self.scalar("degrees"))
        return rng.choice(self._listed(kind))

    def _listed(self, kind: str) -> list[str]:
        return self._share(re.split(r",\s", self._tables["values"][kind]))

    def _share(self, entries: list[Any]) -> list[Any]:
        numbered = enumerate(entries, start=1)
        return [entry for number, entry in numbered if (number % HELD_OUT_EVERY == 0) == self._held_out]
