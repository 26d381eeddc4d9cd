"""Fine-tune Hugging Face language models on TPUs. The public names are listed in `__init__.pyi`."""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
