"""The one rule for which precision a model runs in."""

from typing import get_args

from pipeline.core.errors import UsageError
from pipeline.detectors import Device, Precision


def check_choices(device: str, precision: str) -> None:
    for name, value, kind in (("device", device, Device), ("precision", precision, Precision)):
        if value not in get_args(kind):
            raise UsageError(f"--{name} must be one of {', '.join(get_args(kind))}.")


def choose_precision(
    device: Device, precision: Precision, *, int8_is_safe: bool, no_int8: str | None = None
) -> Precision:
    """Settle `auto`, and refuse a precision that cannot run on `device`.

    `int8_is_safe` means that its loss was measured at 0.5 mAP or less, or that the user's own file
    is int8. `no_int8` is the message for a model that cannot run in int8 at all.
    """
    if precision == "auto":
        return "fp16" if device == "cuda" else "int8" if int8_is_safe else "fp32"
    if precision == "int8" and device == "cuda":
        raise UsageError("int8 runs on CPUs only. Add --device cpu, or use --precision fp16.")
    if precision == "fp16" and device == "cpu":
        raise UsageError("fp16 runs on GPUs only. On CPUs use --precision int8, bf16 or fp32.")
    if precision == "int8" and no_int8:
        raise UsageError(no_int8)
    return precision
