"""The speed suite's results as tables, with the ratios that matter."""

from collections.abc import Callable, Iterator

from lpm_nerfstudio.bench.results import table
from lpm_nerfstudio.bench.speed.plan import GROWTH_STEPS, SIZES, SizeName

Rows = Iterator[tuple[str, str]]
_COMMANDS = {
    "eval": "ns-eval",
    "render": "ns-render",
    "export": "ns-lpm export",
    "nerfstudio_export": "ns-export",
    "page": "ns-lpm export, a cleaned page",
    "shrink": "ns-lpm export, shrunk by half",
    "film": "ns-lpm render",
    "mesh": "ns-lpm mesh",
    "report": "ns-lpm report",
}


def speed_tables(results: dict) -> str:
    threads, sections = results["threads"], []
    parts: dict[str, Callable[[dict], Rows]] = {"startup": _startup, "growth": _growth}
    if whole := [row for part, rows in parts.items() if part in results for row in rows(results[part])]:
        sections.append(table(["", "400×300"], whole))
    if "poses" in results:
        sections.append(table(["", "without poses"], list(_poses(results["poses"]))))
    columns = {name: dict(_rows_of_size(measured, name, threads)) for name, measured in results["sizes"].items()}
    if labels := dict.fromkeys(label for column in columns.values() for label in column):
        header = [f"{SIZES[name].gaussians:,} at {SIZES[name].width}×{SIZES[name].height}" for name in columns]
        sections.append(
            table(["", *header], [[label, *(c.get(label, "") for c in columns.values())] for label in labels])
        )
    return "\n\n".join([*sections, f"On the CPU, with {_threads(threads)} unless a row says otherwise."])


def _rows_of_size(measured: dict, name: SizeName, threads: int) -> Rows:
    if "step" in measured:
        yield from _against_yardstick(measured["step"], "step", "ns-train step", threads)
        yield from _against_yardstick(measured["step"], "frame", "forward-only frame", threads)
        yield from _other_frames(measured["step"]["all_threads"])
        yield "peak memory against need", _memory(measured["step"]["all_threads"])
    if "kernels" in measured:
        yield from _kernels(measured["kernels"])
    if "lpm" in measured:
        yield from _lpm(measured["lpm"])
    if "hosts" in measured:
        yield from _hosts(measured["hosts"])
    if "commands" in measured:
        for command, label in _COMMANDS.items():
            if f"{command}_seconds" in measured["commands"]:
                yield f"{label}, whole command", _time(measured["commands"][f"{command}_seconds"])
    if "matching" in measured:
        yield from _matching(measured["matching"], SIZES[name].images)


def _startup(startup: dict) -> Rows:
    warm, imports = startup["first_step_seconds"], startup["imported_seconds"]
    yield "first step done, cold caches", _time(startup["cold_first_step_seconds"])
    yield "first step done, warm caches", _time(warm)
    yield "nerfstudio's imports alone", _time(imports)
    yield "warm start-up beyond those", _time(warm - imports)
    yield "our entry points add", _time(startup["entry_point_seconds"])


def _poses(posing: dict) -> Rows:
    theirs = posing["exhaustive"]
    for kind in "photographs", "video":
        yield f"first step done, from {kind}", _placed(posing[kind], posing[kind]["first_step_seconds"])
    yield "poses alone, by pycolmap's exhaustive pipeline", _placed(theirs, theirs["seconds"])
    yield "gain over it, from photographs", f"{theirs['seconds'] / posing['photographs']['first_step_seconds']:.1f}×"


def _placed(result: dict, seconds: float) -> str:
    return f"{seconds:.1f} s ({result['cpu_seconds']:.1f} s of CPU), {result['registered']} images placed"


def _growth(growth: dict) -> Rows:
    quarters = ", ".join(f"{resident / 2**20:,.0f}" for resident in growth["resident_bytes_by_quarter"])
    yield f"memory in each quarter of {GROWTH_STEPS:,} steps", f"{quarters} MiB"


def _against_yardstick(step: dict, figure: str, label: str, threads: int) -> Rows:
    one, many = (step[run][f"{figure}_seconds"] for run in ("one_thread", "all_threads"))
    yield f"{label}, {_threads(1)}", _time(one)
    if threads > 1:
        yield f"{label}, {_threads(threads)}", _time(many)
        yield f"{label}, gain from threads", f"{one / many:.2f}×"
    if "yardstick" in step:
        theirs = step["yardstick"][f"{figure}_seconds"]
        yield f"{label}, yardstick ({_threads(1)})", _time(theirs)
        yield f"{label}, gain over yardstick", f"{theirs / many:.1f}× ({theirs / one:.1f}× on {_threads(1)})"


def _other_frames(ours: dict) -> Rows:
    yield "viewer frame", _time(ours["viewer_frame_seconds"])
    yield "evaluation, one image", _time(ours["eval_image_seconds"])


def _kernels(measured: dict) -> Rows:
    rates = measured["rates"]
    yield (
        "one core's limits",
        f"{rates['arithmetic'] / 1e9:.1f} G vector operations/s, {rates['memory'] / 1e9:.0f} GB/s",
    )
    for name, kernel in measured["kernels"].items():
        distance = kernel["seconds"] / kernel["least_seconds"]
        yield (
            f"{name.lstrip('_')} ({_threads(1)})",
            f"{_time(kernel['seconds'])}, {distance:.1f}× the {kernel['limit']} limit",
        )


def _lpm(lpm: dict) -> Rows:
    yield "LPM round", _time(lpm["round_seconds"])
    yield "error maps for one round", _time(lpm["observe_seconds"])
    yield "LPM's share of training", f"{lpm['share']:.2%}"
    yield "peak memory against need, with growth", _memory(lpm)


def _hosts(hosts: dict) -> Rows:
    for figure, label in {"mean_step_seconds": "mean step", "frame_seconds": "frame with depth"}.items():
        for host, measured in hosts.items():
            ratio = "" if host == "plain" else f", {measured[figure] / hosts['plain'][figure]:.2f}× plain"
            yield f"{label}, {host} host", _time(measured[figure]) + ratio


def _matching(matching: dict, images: int) -> Rows:
    seconds = matching["matching_seconds"]
    yield "images to match", f"{images:,} ({matching['matcher']})"
    yield "matching", f"{_time(seconds)} ({_time(seconds / images)} an image)"
    yield "first step done, with those images", _time(matching["first_step_seconds"])


def _memory(run: dict) -> str:
    peak, needed = run["peak_bytes"], run["needed_bytes"]
    return f"{peak / 2**20:,.0f} / {needed / 2**20:,.0f} MiB = {peak / needed:.2f}×"


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:,.2f} s"


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"
