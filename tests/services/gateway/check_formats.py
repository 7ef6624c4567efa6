"""Compares the parser with canitoolcall's fixtures: python -m tests.services.gateway.check_formats

Each is parsed whole and a character at a time, and judged by its soft rule, which ignores white space around text.
"""

import json
from collections import Counter

from tests.harness.outside_calls import outside_calls
from tests.harness.tool_models import parse


def verdict(fixture):
    format, raw = fixture["format"], fixture["raw_output"]
    options = {key: fixture[key] for key in ("functions", "in_reasoning")}
    reasoning, text, calls, is_complete = whole = parse(format, [raw], **options)
    if parse(format, [*raw, ""], **options) != whole:
        return "depends on the chunks"
    wanted = fixture.get("expected")
    if calls and not is_complete:
        return "streamed a call that was never finished"
    if not wanted:
        return "made a call" if calls else "pass"
    if [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls] != wanted["tool_calls"]:
        return "other calls"
    texts = [(wanted.get(key) or "").strip() for key in ("reasoning_content", "content")]
    return "pass" if [reasoning.strip(), text.strip()] == texts else "other text"


def main():
    counts = Counter()
    for fixture in outside_calls():
        counts[result := verdict(fixture)] += 1
        if result != "pass":
            print(f"{fixture['id']}: {result}")
    print(dict(counts))


if __name__ == "__main__":
    main()
