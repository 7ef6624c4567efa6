"""Which words one of Ollama's Go templates can put into a plain chat. The template is scanned, and never run."""

import re

_ACTION = re.compile(r"\{\{-?\s*((?:/\*.*?\*/|\"(?:\\.|[^\"\\])*\"|`[^`]*`|[^\"`])*?)\s*-?\}\}", re.DOTALL)
_BEYOND_PLAIN_CHAT = re.compile(r"tool|think|suffix|image|ipython|document|control|citation", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


def plain_chat_words(template: str) -> list[str]:
    """Returns the words of the template's own text, without the branches for tools, reasoning and infill."""
    branches: list[bool] = []  # For each open block, whether a plain chat can take its current branch.
    words: list[str] = []
    parts = _ACTION.split(template)
    for text, action in zip(parts[::2], [*parts[1::2], ""], strict=True):
        if all(branches):
            words += words_of(text)
        keyword, condition = re.split(r"\b(?<=\w)|$", action, maxsplit=1)
        # `or .System .Tools` and `not .Tools` also hold in a plain chat.
        is_plain = not _BEYOND_PLAIN_CHAT.search(condition) or bool(
            re.match(r"\s*(if\s+)?(not|or \.System)", condition)
        )
        if keyword in ("if", "range", "with", "define", "block"):
            branches.append(is_plain)
        elif keyword == "else" and branches:
            branches[-1] = is_plain
        elif keyword == "end" and branches:
            branches.pop()
    return words


def is_for_chat(template: str) -> bool:
    """The template of a base model passes the prompt on as it is, and may have a branch for infill."""
    if re.search(r"\.(Messages|System)\b", template):
        return True
    return ".Suffix" not in template and bool(plain_chat_words(template))
