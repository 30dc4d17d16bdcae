"""`gdjax run`: a config's experiments, recorded in a new folder."""

import os
import platform
import tempfile
from contextlib import suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path

import jax
import msgspec

from gdjax import __version__
from gdjax.cli.config import Config, read_config
from gdjax.cli.experiment import carry_out, check
from gdjax.cli.outputs import as_json
from gdjax.display import printable
from gdjax.errors import DataError, DivergenceError
from gdjax.model.saved import replacing


def run(path: str, output: str | None = None) -> None:
    config = read_config(path)
    config.output = os.path.abspath(os.path.expanduser(output or config.output))
    try:
        os.makedirs(config.output, exist_ok=True)
        tempfile.TemporaryFile(dir=config.output).close()
    except OSError as error:
        raise DataError(f"cannot make a folder in {config.output}: {error.strerror}") from None
    folder, results = None, {}
    try:
        for experiment in config.experiment:
            check(experiment)
        for experiment in config.experiment:
            findings = carry_out(experiment)
            print(f"== {experiment.name}", findings.text(), "", sep="\n", flush=True)
            folder = folder or _new_folder(config)  # only now, so that bad input leaves none
            results[experiment.name] = findings.figures()
            _write(folder / "results.json", results)
            (own := folder / experiment.name).mkdir()
            if findings.fit:
                findings.fit.save(own / "model.json")
            for kind in experiment.plots or ():
                along = [experiment.plot_x] if experiment.plot_x else []
                findings.draw(kind, own / f"{kind}.png", *along)
    except (DataError, DivergenceError) as error:
        raise type(error)(f"{path}, experiment {experiment.name!r}: {error}") from None
    print("Results are in", printable(str(folder)))


def _new_folder(config: Config) -> Path:
    """The first free NAME-1, NAME-2, …, holding what is needed to repeat the run."""
    for number in count(1):
        with suppress(FileExistsError):
            (folder := Path(config.output, f"{config.name}-{number}")).mkdir()
            break
    versions = {name: version(name) for name in ("jax", "jaxlib", "numpy", "optax")}
    environment = {
        "versions": {"gdjax": __version__, "python": platform.python_version(), **versions},
        "platform": platform.platform(),
        "devices": [device.device_kind for device in jax.local_devices()],
    }
    _write(folder / "config.json", msgspec.to_builtins(config))
    _write(folder / "environment.json", environment)
    return folder


def _write(path: Path, value: object) -> None:
    with replacing(path) as draft:
        draft.write_text(as_json(value, indent=2) + "\n")
