"""The peers' packages, none of which dpbench needs."""

import warnings
from importlib import import_module
from typing import Any

from dpbench.errors import UsageError

PACKAGES = {
    "opacus": ("opacus", "pip install '.[opacus]' in the checkout"),
    "opacus-ghost": ("opacus", "pip install '.[opacus]' in the checkout"),
    "fastdp": ("fastDP", "pip install it from github.com/awslabs/fast-differential-privacy"),
    "jax-privacy": ("jax_privacy", "pip install jax-privacy"),
}


def package_of(engine: str) -> Any:
    name, remedy = PACKAGES[engine]
    if engine == "fastdp":  # it decorates with torch.jit.script, which torch no longer exports
        vars(import_module("torch.jit")).setdefault("script", import_module("torch.jit._script").script)
    try:
        with warnings.catch_warnings(action="ignore"):  # of the deprecated parts of torch that it uses
            return import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"engine={engine} needs the package {error.name}; {remedy}") from error
