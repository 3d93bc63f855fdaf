"""The probe's findings, as data and as text."""

from typing import Any

from puffer_ext.cli.probing.samples import Result, Sample
from puffer_ext.store import size_text

VERSION = 1
_WORTHWHILE_RATIO = 1.5
_SMALL_BYTES = 100_000_000


def build(env_name: str, sample: Sample, results: list[Result]) -> dict[str, Any]:
    """`results` starts with the uncompressed one."""
    best = max(results, key=lambda result: result["ratio"])
    return {
        "version": VERSION,
        "env": env_name,
        "storage": sample.kind,
        "sampled": sample.count,
        "size": sample.size,
        "dense_bytes": sample.dense_bytes,
        "methods": results,
        "helps": best["ratio"] >= _WORTHWHILE_RATIO,
        "verdict": _verdict(sample, results, best),
    }


def _verdict(sample: Sample, results: list[Result], best: Result) -> str:
    if wrong := [result["method"] for result in results if not result["exact"]]:
        return f"Do not use {' or '.join(wrong)} here: the bytes came back changed. That is a bug."
    if best["ratio"] < _WORTHWHILE_RATIO:
        return (
            f"Compression will not help here: no method tried reaches {_WORTHWHILE_RATIO}x. "
            "`auto` notices that, and stays within 1.05 times dense memory."
        )
    dense = results[0]
    auto = next((result for result in results if result["method"] == "auto"), best)
    chosen = auto if auto["ratio"] >= _WORTHWHILE_RATIO else best
    slow = _step_seconds(chosen) > chosen["ratio"] * _step_seconds(dense)
    verdict = (
        f"{'Compression costs more time than it saves memory' if slow else 'Compression helps'}: "
        f"`{chosen['method']}` takes {size_text(chosen['predicted_bytes'])} in place of "
        f"{size_text(sample.dense_bytes)}, {_speeds(chosen, dense)}."
    )
    if slow:
        added = 1e6 * (_step_seconds(chosen) - _step_seconds(dense))
        verdict += (
            f" That adds {added:,.1f} microseconds to a step; compare that with your training's."
        )
    if best["ratio"] > 1.2 * chosen["ratio"]:
        verdict += (
            f" If memory comes first, `{best['method']}` takes "
            f"{size_text(best['predicted_bytes'])}, {_speeds(best, dense)}."
        )
    if sample.dense_bytes < _SMALL_BYTES:
        verdict += " At this size there is little memory to save either way."
    return verdict


def _step_seconds(result: Result) -> float:
    """To write a step and read it once."""
    return 1 / result["writes_per_second"] + 1 / result["reads_per_second"]


def _speeds(result: Result, dense: Result) -> str:
    writes = result["writes_per_second"] / dense["writes_per_second"]
    reads = result["reads_per_second"] / dense["reads_per_second"]
    return f"writing at {writes:.2f} and reading at {reads:.2f} times the uncompressed speed"


def render(report: dict[str, Any], sample: Sample) -> str:
    unit = "steps" if sample.kind == "rollout" else "transitions"
    rows = [("method", "ratio", "memory", "writes/s", "reads/s", "exact")]
    rows += [
        (
            result["method"],
            f"{result['ratio']:.1f}x",
            size_text(result["predicted_bytes"]),
            _rate(result["writes_per_second"]),
            _rate(result["reads_per_second"]),
            "yes" if result["exact"] else "NO",
        )
        for result in report["methods"]
    ]
    return "\n".join(
        [
            f"{report['env']}: {sample.count:,} {unit} from a random policy.",
            f"Memory is predicted for the observations of {sample.describe()}.",
            "",
            *(f"{name:<14}" + "".join(f"{cell:>11}" for cell in cells) for name, *cells in rows),
            "",
            report["verdict"],
        ]
    )


def _rate(per_second: float) -> str:
    return f"{per_second / 1e6:.1f}M" if per_second >= 1e6 else f"{per_second / 1e3:.1f}k"
