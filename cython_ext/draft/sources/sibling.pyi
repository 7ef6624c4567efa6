from typing_extensions import disjoint_base

from draftmesh.cython_ext.draft.sources.prompt_index import PromptIndex

@disjoint_base
class Sibling(PromptIndex): ...
