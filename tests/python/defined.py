"""The built-in operators as their definitions: `defined.rms_norm(x, weight, eps)`."""

from tensorweld._ops.definitions import definition_of


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return definition_of(name)
