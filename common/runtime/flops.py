"""Counting a step's floating-point operations, and what share of a card's peak they are."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Dense bf16 and fp16, in TFLOP/s, from NVIDIA's data sheets. The first name that a card's own holds counts.
PEAKS = {"H100 NVL": 835, "H200 NVL": 835, "H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312, "RTX A6000": 155}


def peak_tflops(device: torch.device, precision: str) -> float | None:
    """Of one card, if it is known."""
    if device.type != "cuda" or precision == "fp32":
        return None
    card = torch.cuda.get_device_name(device)
    return next((peak for name, peak in PEAKS.items() if f" {name} " in f" {card.replace('-', ' ')} "), None)


class Observer(TorchDispatchMode):
    """Calls `see` after each of torch's operations. Unlike FlopCounterMode it changes none, compiled or not."""

    supports_higher_order_operators = True

    def __init__(self, see: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()
        self.see = see

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would step aside."""
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        self.see(operation, args, kwargs or {}, result)
        return result


class FlopCount:
    """Of matrix products, convolutions and attention, forward and backward. A multiply-add is two."""

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # slow to import

        self.total = 0
        self._formulas = flop_registry

    def counting(self) -> Observer:
        """A context whose operations are added to `total`."""
        return Observer(self._add)

    def _add(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        packet = getattr(operation, "overloadpacket", None)
        aten = torch.ops.aten
        if packet is aten._scaled_dot_product_flash_attention_for_cpu:  # torch has formulas only for a GPU's
            self.total += 2 * _attention_product(args[0], args[1])
        elif packet is aten._scaled_dot_product_flash_attention_for_cpu_backward:
            self.total += 5 * _attention_product(args[1], args[2])  # as torch counts it, with the scores made again
        elif packet in self._formulas:
            options = {name: value for name, value in kwargs.items() if name != "out"}
            with suppress(Exception):  # a formula that does not know some form of its operation must not end a run
                self.total += self._formulas[packet](*args, **options, out_val=result)


def _attention_product(queries: torch.Tensor, keys: torch.Tensor) -> int:
    """Of (B, heads, L, d) queries with their keys."""
    return 2 * math.prod(queries.shape) * keys.shape[-2]
