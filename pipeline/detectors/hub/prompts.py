"""From what the user gave as `--find` to classes, and to the phrases that stand for each."""

import re
import unicodedata
from collections.abc import Sequence

from pipeline.core.errors import UsageError
from pipeline.core.names import class_key

_EXAMPLE = '--find "raccoon, van=a white delivery van"'
_TEMPLATES = ("{}", "a {}", "a photo of a {}", "a photo of the {}", "an image of a {}")
#: VOC runs these words together, and the text model would not know them so.
_SPELT_OUT = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv"}
#: Up to a comma, semicolon or line break that is not inside quotes.
_ENTRY = re.compile(r"""(?:(?<!\w)(?:"[^"]*"|'[^']*'(?!\w))|[^,;\n\r])+""")
#: Windows' command prompt passes single quotes on.
_QUOTED_WHOLE = re.compile(r"""^\s*(["'])((?:(?!\1).)*)\1\s*$""")
_TYPOGRAPHIC = str.maketrans("\u201c\u201d\u2018\u2019\uff0c\uff1b\uff1d\ufeff", "\"\"'',;= ")


def parse_prompts(find: str | Sequence[str]) -> dict[str, str]:
    """Each name with its description, or else with itself, sorted by name.

    One string holds entries between commas. In a list, a description may itself hold commas.
    """
    entries: list[str] = []
    for item in [find] if isinstance(find, str) else find:
        if not isinstance(item, str):
            raise UsageError(f"{item!r} is not a name to find. Write names as in {_EXAMPLE}.")
        text = unicodedata.normalize("NFC", item).translate(_TYPOGRAPHIC)
        is_one_pair = not isinstance(find, str) and re.fullmatch("[^,;=]+=[^=]+", text)
        entries += [text] if is_one_pair else _ENTRY.findall(_QUOTED_WHOLE.sub(r"\2", text))

    prompts: dict[str, tuple[str, str]] = {}
    for entry in filter(None, map(_trimmed, entries)):
        name, equals, description = map(_trimmed, entry.partition("="))
        if not name or (equals and not description):
            missing = "description" if name else "name"
            raise UsageError(f"--find has no {missing} in {entry!r}. Write it as in {_EXAMPLE}.")
        if "=" in description or re.search("[,;]", name):
            raise UsageError(f"--find cannot tell the names in {entry!r} apart. Write {_EXAMPLE}.")
        prompt = name, description or name
        first = prompts.setdefault(class_key(name), prompt)
        if phrases(first[1]) != phrases(prompt[1]):
            raise UsageError(
                f"--find names one class twice, as {'='.join(dict.fromkeys(first))!r} and as "
                f"{entry!r}. Keep one of them."
            )
    if not prompts:
        raise UsageError(f"--find names nothing. Write it as in {_EXAMPLE}.")
    return dict(sorted(prompts.values()))


def as_entries(prompts: dict[str, str]) -> tuple[str, ...]:
    """A list from which `parse_prompts` gives `prompts` again."""
    return tuple(name if name == text else f"{name}={text}" for name, text in prompts.items())


def phrases(description: str) -> list[str]:
    """The phrases whose embeddings are averaged for one class. The first is the shortest."""
    words = description.lower().replace("_", " ").removesuffix(".")
    words = re.sub(r"^(an? (photo|picture|image) of )?((an?|the) )?", "", words) or words
    return [template.format(_SPELT_OUT.get(words, words)) for template in _TEMPLATES]


def _trimmed(text: str) -> str:
    return " ".join(text.split()).strip("\"' ")
