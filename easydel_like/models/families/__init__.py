"""One short file for each family: how its config reads, and how its weights are named."""

import importlib
import pkgutil

from easydel_like.models.families.gemma import GemmaConfig
from easydel_like.models.families.gemma2 import Gemma2Config
from easydel_like.models.families.gemma3 import Gemma3TextConfig
from easydel_like.models.families.gpt2 import GPT2Config
from easydel_like.models.families.llama import LlamaConfig
from easydel_like.models.families.mistral import MistralConfig
from easydel_like.models.families.mixtral import MixtralConfig
from easydel_like.models.families.olmo import OlmoConfig
from easydel_like.models.families.olmo2 import Olmo2Config
from easydel_like.models.families.phi3 import Phi3Config
from easydel_like.models.families.qwen2 import Qwen2Config
from easydel_like.models.families.qwen3 import Qwen3Config
from easydel_like.models.families.qwen3_moe import Qwen3MoeConfig

# Importing a family's file registers it. Only the classes in `__all__` are public.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = [
    "GPT2Config",
    "Gemma2Config",
    "Gemma3TextConfig",
    "GemmaConfig",
    "LlamaConfig",
    "MistralConfig",
    "MixtralConfig",
    "Olmo2Config",
    "OlmoConfig",
    "Phi3Config",
    "Qwen2Config",
    "Qwen3Config",
    "Qwen3MoeConfig",
]
