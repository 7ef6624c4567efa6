"""Which of a gateway's models a name stands for."""

from collections.abc import Collection


def resolve_name(name: str, served: Collection[str]) -> str | None:
    """Ollama's clients take a name to be the same in any case, and with or without the tag `latest`."""
    if name in served:
        return name
    plain = _plain(name)
    alike = [each for each in served if _plain(each) == plain]
    return alike[0] if len(alike) == 1 else None


def _plain(name: str) -> str:
    return name.lower().removeprefix("ollama:").removesuffix(":latest")
