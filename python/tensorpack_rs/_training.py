"""What TensorFlow's and Keras's training code mean by the names in a checkpoint."""

import re
from collections.abc import Collection

from . import _native
from ._source import Source

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"

_TF1_SLOT = (
    r"(?s)(.+)/(?:(?:Lazy|Sparse)?Adam(?:W|WeightDecayOptimizer)?|Ada[mM]ax|Nadam|AMSGrad|LAMB|adam_[mv]|lamb_[mv]"
    r"|(?:LARS)?MomentumW?|RMSProp|(?:Proximal)?Adagrad(?:DA)?|Adadelta|Ftrl|Adafactor|adafactor_(?:m|v|vr|vc))"
    r"(?:_\d+)?"
)
_KERAS_STATE = (
    r"(?s)(?:.*/)?optimizer/(?:_variables/\d+|_?iter(?:ations)?|_?learning_rate|beta_[12]|decay|momentum|rho)"
)


def is_bookkeeping(name: str) -> bool:
    """The strings with which TF 2 matches keys to objects. They hold no weights."""
    return name == OBJECT_GRAPH or name.endswith("/.ATTRIBUTES/OBJECT_CONFIG_JSON")


def is_adam_power(name: str) -> bool:
    """TF 1's two scalars of Adam, which are no slot of any variable."""
    return re.fullmatch(r"(?s)(?:.*/)?beta[12]_power(?:_\d+)?", name) is not None


def variables(source: Source, names: Collection[str]) -> list[tuple[str, str, bool]]:
    """Each variable of the object graph, if any: its key, its name, and whether it is optimizer state."""
    if OBJECT_GRAPH not in names or source.describe(OBJECT_GRAPH) != ("string", []):
        return []
    return _native.object_graph_variables(source.read(OBJECT_GRAPH, None, None).item())


def optimizer_state(names: Collection[str], graph: list[tuple[str, str, bool]]) -> set[str]:
    marked, present = {key: is_state for key, _, is_state in graph}, set(names)

    def is_state(name: str) -> bool:
        if name in marked:
            return marked[name]
        if slot := re.fullmatch(_TF1_SLOT, name):
            return slot[1] in present
        return "/.OPTIMIZER_SLOT/" in name or bool(
            re.fullmatch(_KERAS_STATE, name.removesuffix(VALUE_SUFFIX))
        )

    return set(filter(is_state, names))


def matches(name: str, pattern: str) -> bool:
    """Whether a glob matches a name, with or without TF 2's suffix. A name also matches itself."""
    from fnmatch import fnmatchcase

    return any(
        form == pattern or fnmatchcase(form, pattern) for form in (name, name.removesuffix(VALUE_SUFFIX))
    )
