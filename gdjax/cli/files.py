"""The commands that fit files: fit, sweep, select and verify."""

import csv
import dataclasses
import os
import re
import sys
from itertools import product
from pathlib import Path
from typing import Any

import jax

from gdjax.cli.arguments import PLOTS, UsageError
from gdjax.cli.optimizers import rule
from gdjax.cli.outputs import as_json, check_outputs
from gdjax.cli.results import run_task
from gdjax.data.hosts import together
from gdjax.io.file import File
from gdjax.io.scan import Table

PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_DEGREES = re.compile(r"(?s)(?:(?P<name>.+?)=)??(?P<low>-?\d+)(?:-(?P<high>\d\d?))?(?:,|\Z)")


def estimate(
    task: str,
    files: list[str],
    json: bool = False,
    summary: bool = False,
    save: str | None = None,
    plot: str | None = None,
    plot_kind: str | None = None,
    plot_x: str | None = None,
    **options: Any,
) -> None:
    if plot_kind and plot is None:
        raise UsageError("--plot-kind needs --plot, the file to draw in")
    if plot is not None and Path(plot).suffix.lower() not in PICTURES:
        raise UsageError(f"--plot must end in one of {', '.join(PICTURES)}, not {plot!r}")
    if plot_x is not None and (plot is None or plot_kind not in (None, "fit")):
        raise UsageError("--plot-x needs --plot, and is for the plot of the kind fit")
    usual = "path" if isinstance(options.get("l1"), str | list) else PLOTS[task][0]
    kind = plot_kind or (usual if plot_x is None else "fit")
    if kind == "validation" and "validation" not in options:
        raise UsageError("--plot-kind validation needs --validation, the held-out files")
    if "optimizers" in options:
        options["optimizers"] = {name: rule(name) for name in options["optimizers"].split(",")}
    leads = _join(*(options.pop(name, None) for name in ("coordinator", "processes", "process_id")))
    with together(local=False):
        file, target = _problem(files, options)
        inputs = file.paths()
        if "validation" in options:
            options["validation"] = dataclasses.replace(file, path=options["validation"])
            inputs = [*inputs, *options["validation"].paths()]
        check_outputs([save, plot] if leads else [], inputs)
    outcome = run_task(task, file, target, [kind], **options)
    if not leads:
        return
    if save:
        outcome.fit.save(save)
    print(as_json(outcome.figures(summary)) if json else outcome.text(summary))
    if plot:
        outcome.draw(kind, plot, plot_x)


def verify(files: list[str] | None = None, **options: Any) -> int:
    from gdjax.audit import self_test

    if files:
        file, target = _problem(files, options)
        outcome = run_task("fit", file, target, **options)
        audit = outcome.fit.verify(file, target, weights=outcome.weights)
    elif options:
        raise UsageError("the self-test takes no options: name a FILE to check a fit")
    else:
        audit = self_test()
    print(audit)
    return int(audit.verdict == "wrong")


def source(files: list[str], options: dict[str, Any]) -> File:
    """The files, with the options about reading them, which are taken out of `options`."""
    names = [field.name for field in dataclasses.fields(File) if field.name in options]
    return File(files, **{name: options.pop(name) for name in names})


def column_names(file: File, texts: list[str]) -> list[str]:
    """Each text is one column's whole name, or else a line of CSV."""
    if not any("," in text for text in texts):
        return texts
    first = Table(file).parts[0]
    names = []
    for text in texts:
        whole = "," not in text or first.has(text)
        names += [text] if whole else next(csv.reader(text.splitlines(keepends=True)))
    return names


def _problem(files: list[str], options: dict[str, Any]) -> tuple[File, str | list[str] | None]:
    """The rows and the target. What stays in `options` is ready for the library."""
    file = source(files, options)
    for name in options.keys() & {"target", "features", "categorical"}:
        options[name] = column_names(file, options[name])
    if len(ways := column_names(file, [options.get("cov", "")])) > 1:
        options["cov"] = ways
    if "degree" in options:
        options["degree"], *others = _degrees(options["degree"])
        if others:
            raise UsageError("--degree takes one degree: `gdjax select` compares several")
    if "degrees" in options:
        options["degrees"] = _degrees(options["degrees"])
    if re.fullmatch(r"-?\d+", options.get("folds", "")):
        options["folds"] = int(options["folds"])
    targets = options.pop("target", [None])
    return file, targets if len(targets) > 1 else targets[0]


def _degrees(texts: list[str]) -> list[Any]:
    """Every model meant by texts such as "3", "1-4,6" or "hour=1-3,day=2"."""
    choices: dict[str | None, list[int]] = {}
    for text in texts:
        name, at = None, 0
        while not at or at < len(text):
            if not (item := _DEGREES.match(text, at)):
                raise UsageError(f"a degree is a whole number or NAME=NUMBER, not {text!r}")
            name, at = item["name"] or name, item.end()
            low, high = int(item["low"]), int(item["high"] or item["low"])
            if high < low:
                raise UsageError(f"a range of degrees must rise, unlike {text!r}")
            choices.setdefault(name, []).extend(range(low, high + 1))
    if None not in choices:
        return [dict(zip(choices, each, strict=True)) for each in product(*choices.values())]
    if len(choices) > 1:
        raise UsageError("give one degree for all columns or degrees by column, not both")
    return choices[None]


def _join(coordinator: str | None, processes: int | None, process_id: int | None) -> bool:
    """Join a job of several hosts, if there is one. Returns whether this host reports."""
    if (coordinator, processes, process_id) == (None, None, None):
        return True
    if not re.fullmatch(r".+:\d+", coordinator or "") or process_id not in range(processes or 0):
        raise UsageError("give --coordinator HOST:PORT, --processes N and a --process-id below N")
    # JAX's network library writes to the standard output descriptor, which would spoil --json.
    sys.stdout = os.fdopen(os.dup(1), "w", errors=sys.stdout.errors)
    os.dup2(2, 1)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=coordinator,  # or it would listen on every interface
        cluster_detection_method="deactivate",
    )
    return process_id == 0
