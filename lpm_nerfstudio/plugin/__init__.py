"""Everything that knows nerfstudio. Every `ns-*` command imports this package, so it must stay light."""

import warnings

# Nerfstudio uses three decorators that newer torch deprecates, and loads its plugins just before it reaches them.
warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\.custom_(fwd|bwd)", FutureWarning, r"nerfstudio\.")
warnings.filterwarnings("ignore", r"`torch\.jit\.script` is deprecated", FutureWarning)
