"""The buffer in which a device keeps the activations of one batch."""

from quantship.fit.layout import Layer, Layout, Load

_F32 = 4
RESIDUALS = 3


def input_bytes(layout: Layout, load: Load) -> int:
    """What every device that computes is handed: the activations, and a mask for each kind of cache."""
    windows = {layer.attention.window_tokens for layer in layout.layers if layer.attention}
    masks = sum(map(load.cells, windows)) * (2 if load.flash_attention else _F32)
    return load.step_tokens * (masks + _F32 * layout.width)


def layer_bytes(layout: Layout, layer: Layer, load: Load) -> int:
    """The most that is in use while the layer runs, beside the inputs."""
    widest = widest_activations(layer, load)
    return _F32 * load.step_tokens * (widest + RESIDUALS * layout.width) if widest else 0


def widest_activations(layer: Layer, load: Load) -> int:
    widths = [(3 if part.is_gated else 1) * part.rows for part in layer.feed_forwards]
    if attention := layer.attention:
        scores = 0 if load.flash_attention else attention.heads * load.cells(attention.window_tokens)
        widths.append(2 * attention.query_width + attention.key_width + attention.value_width + scores)
    if recurrence := layer.recurrence:
        widths.append(4 * recurrence.inner_width + 3 * recurrence.convolution_width)
    return max(widths, default=0)


def output_bytes(layout: Layout, load: Load) -> int:
    return _F32 * load.output_tokens * (layout.vocabulary + layout.width)


def streaming_bytes(layout: Layout, layer: Layer, load: Load) -> int:
    """What the first GPU needs to read a prompt for a layer that is on the host.

    The layer's matrices are copied over one by one. A larger one does not fit the gap that the last one left.
    """
    rows = max((part.rows for part in layer.feed_forwards), default=0)
    activations = _F32 * load.step_tokens * (rows + (RESIDUALS - 1) * layout.width)
    return max(sum(layer.matrix_bytes) + activations, layer_bytes(layout, layer, load)) if layer.matrix_bytes else 0
