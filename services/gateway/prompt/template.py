"""A model's chat template, rendered as transformers renders it, in a sandbox."""

import secrets

import jinja2

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import ChatOptions, Json
from draftmesh.services.gateway.prompt.sandbox import template_environment
from draftmesh.shared.model_files.base import ModelFiles


class ChatTemplate:
    def __init__(self, files: ModelFiles) -> None:
        environment = template_environment()
        source, for_tools = files.chat_template(), files.chat_template("tool_use")
        try:
            self._template = environment.from_string(source) if source else None
            self._tool_template = environment.from_string(for_tools) if for_tools else self._template
        except (ValueError, jinja2.TemplateError) as error:
            where = "of --chat-template" if files.given_chat_template else f"in {files.path}"
            line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise DraftmeshError(f"Cannot read the chat template {where}: {line}{str(error).rstrip('.')}.") from None
        self.source = source
        self.sources = [each for each in (source, for_tools) if each]
        self.named_tokens = files.named_tokens
        self.has_tool_variant = self._tool_template is not self._template
        self._answer_defaults: Json = {}
        answered = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
        try:
            self.render(answered, [])
        except DraftmeshError:  # Some templates insist that every answer has a reasoning, if only an empty one.
            self._answer_defaults = {"reasoning_content": ""}
        try:
            plain = self.render([{"role": "system", "content": "."}] * bool(files.preset.system) + answered, [])
        except DraftmeshError:  # A request reports this, if its own messages fail too.
            return
        files.check_plain_chat(plain)

    def render(self, messages: list[Json], tools: list[Json], options: ChatOptions = ChatOptions()) -> str:
        if not options.continue_final_message:
            return self._render(messages, tools, options)
        cut = str(secrets.randbits(128))
        final = messages[-1] | {"content": f"{messages[-1]['content']}{cut} "}
        start, found, rest = self._render([*messages[:-1], final], tools, options).rpartition(cut)
        if not found:
            message = "The chat template leaves the last message out, so it cannot be continued."
            raise DraftmeshError(message, param="continue_final_message")
        return start if rest.startswith(" ") else start.rstrip()  # The template trims what it is given.

    def _render(self, messages: list[Json], tools: list[Json], options: ChatOptions) -> str:
        template = self._tool_template if tools else self._template
        if template is None:
            message = "This model has no chat template; use /v1/completions, or serve it with --chat-template."
            raise DraftmeshError(message, param="messages")
        try:
            chat = {
                "messages": [self._answer_defaults | m if m["role"] == "assistant" else m for m in messages],
                "tools": tools or None,
                "add_generation_prompt": options.add_generation_prompt,
            }
            return template.render({"documents": None} | self.named_tokens | options.variables | chat)
        # Templates walk tools' schemas, and meet shapes there that their authors did not expect.
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            problem = str(error).rstrip(".")
            raise DraftmeshError(f"The chat template refused the messages: {problem}.", param="messages") from None
