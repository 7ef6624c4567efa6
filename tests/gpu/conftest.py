import pytest


@pytest.fixture(autouse=True)
def quick_device_calls(monkeypatch):
    """The interpreter patches all of `triton.language` anew at each call inside a kernel. Once for a module will do."""
    from triton.runtime.interpreter import InterpretedFunction

    modules, call = set(), InterpretedFunction.__call__

    def quick_call(self, *args, **options):
        if self.fn.__module__ in modules:
            return self.rewrite()(*args, **options)
        modules.add(self.fn.__module__)
        return call(self, *args, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", quick_call)
