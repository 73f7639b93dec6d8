"""What the arms found, as JSON and for the terminal. Nothing here loads torch."""

import math
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from snugpack.report.terminal import spelt, summary_table

_SAME_LOSS = 1e-4


@dataclass(frozen=True, kw_only=True)
class Arm:
    trainer: str
    settings: dict[str, Any]
    seconds: float  # of the timed steps
    peak: int  # bytes
    losses: list[float]  # the warm-up's too
    differences: tuple[str, ...] = ()  # why its loss may not be the other arm's


@dataclass(frozen=True, kw_only=True)
class Run:
    """What both arms have in common."""

    device: str
    precision: str
    step_size: int
    total_steps: int
    steps: int  # timed, after one to warm up
    unit: str
    work: int  # real tokens or pixels in the timed steps
    token_ratio: float | None
    micro_batch: int
    dropout: bool
    gains_by_onednn: bool = False  # whether ``snugpack train`` would use another matrix library than these arms
    samples: bytes  # each step's, pickled, so that the process between the arms need not load their libraries


def summarise(
    run: Run, stock: Arm | None, packed: Arm, notes: list[str], unpadded: Arm | None, with_onednn: Arm | None
) -> dict[str, Any]:
    """``stock`` is ``None`` if it does not fit in memory. The speedup is against the faster of it and ``unpadded``."""
    difference = None
    if stock is not None:
        gaps = [abs(a - b) / max(abs(a), 1e-30) for a, b in zip(stock.losses, packed.losses, strict=True)]
        difference = math.nan if any(map(math.isnan, gaps)) else max(gaps)
        notes = notes + _why_losses_differ(run, stock, difference)
    return {
        **{name: getattr(run, name) for name in ("device", "precision", "step_size", "total_steps")},
        "timed_steps": run.steps,
        "token_ratio": run.token_ratio,
        "stock": stock and _figures(run, stock),
        "unpadded": unpadded and _figures(run, unpadded),
        "packed": _figures(run, packed),
        "speedup": stock and min(stock.seconds, (unpadded or stock).seconds) / packed.seconds,
        "packed_with_onednn": with_onednn and _figures(run, with_onednn),
        "onednn_gain": with_onednn and packed.seconds / with_onednn.seconds,
        "loss_difference": difference,
        "notes": notes,
    }


def screen(summary: dict[str, Any]) -> RenderableType:
    arms = {name: summary[name] for name in ("stock", "unpadded", "packed") if summary[name]}
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column(style="bold")
    columns = arms | ({"with oneDNN": summary["packed_with_onednn"]} if summary["onednn_gain"] else {})
    for name in columns:
        table.add_column(name, justify="right")
    speed = next(key for key in summary["packed"] if key.endswith("_per_second"))
    rows = {
        "seconds a step": lambda arm: _rounded(arm["seconds_per_step"]),
        speed.replace("_per_", " a ").replace("_", " "): lambda arm: _rounded(arm[speed]),
        "peak memory, GB": lambda arm: _rounded(arm["peak_memory_bytes"] / 1e9),
        "last loss": lambda arm: spelt(arm["losses"][-1]),
        f"hours for all {summary['total_steps']:,} steps": lambda arm: _rounded(arm["hours"]),
    }
    for label, cell in rows.items():
        table.add_row(label, *map(cell, columns.values()))
    above = {name: summary[name] for name in ("device", "precision", "step_size")}
    above |= {"timed_steps": f"{summary['timed_steps']}, after one to warm up"}
    above |= {name: _described(arm) for name, arm in arms.items()}
    against = ", against the faster of stock and unpadded" if summary["unpadded"] else ""
    below = {
        "speedup": summary["speedup"] and f"{summary['speedup']:.2f}x{against}",
        "oneDNN": summary["onednn_gain"] and f"{summary['onednn_gain']:.2f}x on top, on this CPU only",
        "token_ratio": summary["token_ratio"] and f"{summary['token_ratio']:.2f}",
        "loss_difference": None if summary["stock"] is None else f"{summary['loss_difference']:.1e}, relative, at most",
    }
    below = {name: value for name, value in below.items() if value}
    return Group(summary_table(above), "", table, "", summary_table(below), *map(Text, summary["notes"]))


def _figures(run: Run, arm: Arm) -> dict[str, Any]:
    each = arm.seconds / run.steps
    return {
        "trainer": arm.trainer,
        **arm.settings,
        "seconds_per_step": each,
        f"real_{run.unit}_per_second": run.work / arm.seconds,
        "peak_memory_bytes": arm.peak,
        "hours": each * run.total_steps / 3600,
        "losses": arm.losses,
    }


def _why_losses_differ(run: Run, stock: Arm, difference: float) -> list[str]:
    if difference <= _SAME_LOSS:
        return []
    if math.isnan(difference):
        return ["A loss is not a number, so the two cannot be compared."]
    reasons = ["dropout draws differ", *stock.differences] if run.dropout else list(stock.differences)
    if run.precision != "float32":
        reasons.append("half precision rounds differently")
    if not reasons:
        return ["The losses differ by more than rounding usually does. snugpack verify compares one step closely."]
    return [f"Expect the losses to differ: {'; '.join(reasons)}."]


def _described(arm: dict[str, Any]) -> str:
    settings = (f"{key.replace('_', '-')} {arm[key]:,}" for key in ("micro_batch", "budget") if arm.get(key))
    return "; ".join([arm["trainer"], *settings])


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
