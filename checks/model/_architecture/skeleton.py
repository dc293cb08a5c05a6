"""Builds a config's model class on the meta device: every tensor's name and shape, no memory."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from fleetcheck.checks.lib.formats.config import (
    Part,
    Settings,
    architecture_of,
    refused_config,
    remote_classes,
)
from fleetcheck.checks.lib.text import describe_error, shortened
from fleetcheck.checks.observations import FindingError


class CannotJudgeError(Exception):
    """The tensors cannot be compared with the config. The message says why."""


@dataclass(frozen=True)
class Skeleton:
    model: Any
    # False when the checkpoint may have been written for another class than this one.
    certain: bool

    @property
    def name(self) -> str:
        return type(self.model).__name__


def build_skeleton(part: Part, settings: Settings, config: Any) -> Skeleton:
    """Raises CannotJudgeError, or a FindingError when the class itself refuses the config."""
    config = copy.deepcopy(config)
    # A quantizer needs its own libraries, and often a GPU.
    vars(config).pop("quantization_config", None)
    config._attn_implementation = "eager"
    try:
        model_class, certain = _model_class(part, settings, config)
    except CannotJudgeError:
        raise
    except Exception as error:
        raise CannotJudgeError(f"its class does not import: {describe_error(error)}") from error
    try:
        return Skeleton(_build(model_class, config), certain)
    except Exception as error:
        config_errors = (ValueError, TypeError, KeyError, ZeroDivisionError, AssertionError)
        impossible = "negative dimension" in str(error) or "overflowed" in str(error)
        if certain and (impossible or isinstance(error, config_errors)):
            raise FindingError(refused_config(part.prefix + "config.json", error)) from error
        reason = f"{model_class.__name__} cannot be built without weights: {describe_error(error)}"
        raise CannotJudgeError(reason) from error


def _model_class(part: Part, settings: Settings, config: Any) -> tuple[Any, bool]:
    import transformers

    name = architecture_of(settings)
    remote = [
        reference
        for auto_class, reference in remote_classes(settings).items()
        if auto_class.startswith("AutoModel") and isinstance(reference, str)
    ]
    if remote and part.trust_remote_code:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        reference = next((r for r in remote if r.endswith(f".{name}")), remote[0])
        found = get_class_from_dynamic_module(reference, str(part.folder), local_files_only=True)
        return found, reference.endswith(f".{name}")
    if not name and type(config) in transformers.MODEL_MAPPING:
        found = transformers.MODEL_MAPPING[type(config)]
        return (found[0] if isinstance(found, tuple) else found), False
    # Early Llama checkpoints spell it LLaMAForCausalLM.
    found = getattr(transformers, name.replace("LLaMA", "Llama"), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        advice = "; set `trust_remote_code: true` to use the checkpoint's own" if remote else ""
        raise CannotJudgeError(f"transformers has no model class {shortened(name)!r}{advice}")
    matches_config = isinstance(config, getattr(found, "config_class", None) or object)
    return found, matches_config and not remote


def _build(model_class: Any, config: Any) -> Any:
    import torch

    with ExitStack() as stack:
        stack.enter_context(torch.device("meta"))
        try:
            from transformers import initialization
        except ImportError:
            pass  # transformers 4
        else:
            # As from_pretrained does, where this version has them.
            for name in ("no_init_weights", "no_tie_weights", "meta_device_safe_creation_ops"):
                if hasattr(initialization, name):
                    stack.enter_context(getattr(initialization, name)())
        return model_class(config)
