"""The error that users are meant to read."""


class DraftmeshError(Exception):
    """A fault that one sentence explains.

    The command line prints the sentence without a traceback; a service sends it with `status`.
    """

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def context_overflow(max_model_len: int, excess: str, param: str | None = None) -> DraftmeshError:
    """Builds the error in OpenAI's words, which clients look for before they trim a prompt or change the model."""
    message = f"This model's maximum context length is {max_model_len} tokens, but {excess}."
    return DraftmeshError(message, param=param, code="context_length_exceeded")
