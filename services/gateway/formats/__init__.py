"""How model families write their reasoning and their tool calls.

A chat with tools passes through these modules, under `services/`:

1. `gateway/api/client_chat.py` replaces files by their text, and `formats/tools.py` decides what may be called.
2. `gateway/prompt/adapting.py` rewrites the chat for its template, by what `probing.py` found when the model loaded.
3. `gateway/prompt/grammar.py` writes the answer's grammar, with `call_grammar.py` for the calls, and
   `value_grammar.py` and `tag_grammar.py` for their arguments. `quotes.py` spells the chat's files for the drafter.
4. `worker/sampling/grammar.py` compiles that grammar, and masks each sample.
5. `gateway/formats/parser.py` and `arguments.py` cut the answer into reasoning, text and calls. They and the grammar
   work from the same literals, in `built_in.py`.

To add a format, add its literals there. The tests derive from them too: `test_masks.py` holds the parser and the
grammar together with random valid calls. `python -m tests.services.gateway.check_formats` compares the parser with
canitoolcall's fixtures.
"""
