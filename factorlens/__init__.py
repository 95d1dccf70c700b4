"""Has an in-context learner inferred the hidden variable, where is it kept, and is it used?

The public names are listed in `__init__.pyi`. Each is imported on first use, because torch and
TransformerLens take seconds to load.
"""

import lazy_loader

from factorlens.core import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
