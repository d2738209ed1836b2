"""Reads Kubernetes' amounts, such as 500m and 20Gi. The plugin needs that too, and has no Kubernetes client."""

import string
from decimal import Decimal

_FACTORS = {
    **{f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
    **{letter: Decimal(1000) ** power for power, letter in enumerate("num kMGTPE", start=-3) if power},
}


def parse_quantity(quantity: str | int) -> Decimal:
    """Returns the number for a quantity that a schema or the API server has checked."""
    text = str(quantity)
    for suffix, factor in _FACTORS.items():
        if text.endswith(suffix):
            return Decimal(text.removesuffix(suffix)) * factor
    return Decimal(text)


def multiplied(quantity: str | int, factor: int) -> str | int:
    """Returns so many times the quantity, in the same unit."""
    if isinstance(quantity, int) or factor == 1:
        return quantity * factor
    number = quantity.rstrip(string.ascii_letters)
    return f"{Decimal(number) * factor:f}{quantity.removeprefix(number)}"
