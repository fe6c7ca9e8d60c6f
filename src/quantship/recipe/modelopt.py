"""The recipe's `modelopt` section."""

from quantship.frozen import Frozen


class ModelOptSettings(Frozen):
    pass
