"""The lines that the benchmark prints."""

import statistics
from collections.abc import Iterator, Sequence
from importlib import metadata

import threadpoolctl

import hal
from benchmarks import limits
from benchmarks.libraries import PEERS
from benchmarks.measure import Result
from benchmarks.rows import Row, Table

_LINE = "{:44}{:>10}{:>9}{:>10}  {:12}{:>10}{:>7}  {}"
_ASIDE = "hal_torch", "dynamo"
_NO_PEERS = "hal", *_ASIDE
_GPU_LINE = "{:44}{:>10}{:>9}{:>9}{:>8}{:>8}  {:16}{:>10}{:>7}  {}"


def on_gpu() -> bool:
    return hal.device().info.kind != "cpu"


def header() -> str:
    peers = "best peer", "time", "ratio", "other peers"
    if on_gpu():
        return _GPU_LINE.format("", "hal", "launches", "TFLOP/s", "GB/s", "of copy", *peers)
    return _LINE.format("", "hal", "GFLOP/s", "of limit", *peers)


def machine(peers: Sequence[str]) -> Iterator[str]:
    info = hal.device().info
    yield f"{hal.device()}: {info.model}, {info.target.cores} cores, {info.target.architecture}"
    packages = dict.fromkeys(PEERS[peer] for peer in peers if PEERS[peer] != "hal")
    yield ", ".join([f"hal {hal.__version__}", *(f"{name} {metadata.version(name)}" for name in packages)])
    if on_gpu():
        return
    for pool in threadpoolctl.threadpool_info():
        if pool["internal_api"] == "openblas":
            yield f"OpenBLAS {pool['version']}: {pool['architecture']} kernels, {pool['num_threads']} threads"
    flops, read = limits.peak_flops("float32") / 1e9, limits.dram_bandwidth() / 1e9
    yield f"Limits: {flops:.0f} GFLOP/s in float32, {read:.0f} GB/s from DRAM"


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.{2 if seconds * scale < 100 else 0}f} {unit}"


def _peers(result: Result) -> list[tuple[float, str]]:
    return sorted((seconds, name) for name, seconds in result.seconds.items() if name not in _NO_PEERS)


def ratio(result: Result) -> float:
    return _peers(result)[0][0] / result.seconds["hal"]


def line(row: Row, result: Result) -> str:
    ours, peers = result.seconds["hal"], _peers(result)
    rate = f"{result.flops / ours / 1e9:.0f}" if result.flops else ""
    share = "" if result.limit is None else f"{result.limit / ours:.0%}"
    best = (peers[0][1], _duration(peers[0][0]), f"{ratio(result):.2f}") if peers else ("", "", "")
    aside = [(result.seconds[name], name) for name in _ASIDE if name in result.seconds]
    others = ", ".join(f"{name} {_duration(seconds)}" for seconds, name in peers[1:] + aside)
    if on_gpu():
        rate = f"{result.flops / ours / 1e12:.1f}" if result.flops else ""
        moved = f"{result.nbytes / ours / 1e9:.1f}" if result.nbytes else ""
        launches = "" if result.launches is None else result.launches
        text = _GPU_LINE.format(str(row), _duration(ours), launches, rate, moved, share, *best, others)
    else:
        text = _LINE.format(str(row), _duration(ours), rate, share, *best, others)
    return "\n  ".join([text.rstrip(), *result.failures, *result.notes])


def summary(table: Table, results: Sequence[Result]) -> Iterator[str]:
    shares = [result.limit / result.seconds["hal"] for result in results if result.limit]
    if table.is_streaming and len(shares) > 1:
        yield f"Shares of the copy rate in {len(shares)} rows: {min(shares):.0%} to {max(shares):.0%}"
    ratios = [ratio(result) for result in results if _peers(result)]
    yield from _spread("Ratios", ratios)
    through = [result for result in results if "hal_torch" in result.seconds and _peers(result)]
    own = [x.seconds["hal_torch"] - x.seconds.get("dynamo", 0) for x in through]
    ratios = [_peers(result)[0][0] / seconds for result, seconds in zip(through, own)]
    yield from _spread("Through torch.compile, without Dynamo's own cost, ratios", ratios)
    for peer in table.peers if table.suite == "attention" else ():
        times = [result.seconds for result in results if peer in result.seconds]
        yield from _spread(f"Against {peer}, ratios", [seconds[peer] / seconds["hal"] for seconds in times])


def _spread(label: str, ratios: Sequence[float]) -> Iterator[str]:
    if len(ratios) > 1:
        mean = statistics.geometric_mean(ratios)
        yield f"{label} of {len(ratios)} rows: geometric mean {mean:.2f}, minimum {min(ratios):.2f}"
