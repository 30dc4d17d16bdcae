import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

import gdjax
from gdjax.cli import main
from gdjax.cli.config import Data, Generator
from gdjax.cli.generator import generated
from gdjax.cli.optimizers import RULES

CONFIGS = Path(__file__).parents[1] / "configs"
LATER = "experiment = [{ name = 'a' }, { name = 'b', "
POINTS = "points = { x = [1, 2, 3, 4, 5], y = [1, 2, 1.3, 3.75, 2.25] }\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(config, *more, folder=None):
    """The results of a config, whose every experiment must have left its plots."""
    assert main(["run", str(config), *more]) == 0
    folder = Path(folder or f"runs/{Path(config).stem}-1")
    for experiment in json.loads((folder / "config.json").read_text())["experiment"]:
        for kind in experiment["plots"]:
            assert imread(folder / experiment["name"] / f"{kind}.png").std() > 0.05
    return json.loads((folder / "results.json").read_text(), parse_constant=pytest.fail)


def written(text, path="trial.toml"):
    Path(path).write_text(text)
    return path


def test_every_config_has_a_test():
    names = {f"test_{path.stem.replace('-', '_')}" for path in CONFIGS.glob("*.toml")}
    assert names - set(globals()) == set()


def test_quickstart():
    results = run(CONFIGS / "quickstart.toml")
    assert results["five-points"]["theta"] == pytest.approx([35.15 / 55])
    assert results["five-points-with-intercept"]["theta"] == pytest.approx([0.785, 0.425])
    assert results["polynomial"]["theta"] == pytest.approx([1, -2, 0.5, 1], abs=0.15)
    model = gdjax.load("runs/quickstart-1/polynomial/model.json")
    assert model.theta.tolist() == results["polynomial"]["theta"]


def test_learning_rates():
    (found,) = run(CONFIGS / "learning-rates.toml").values()
    assert found["stable_rate"] == pytest.approx(2 / np.linalg.eigvalsh([[1, 3], [3, 11]])[-1])
    assert (found["best"], found["runs"]["diverged"]) == (0.15, [False] * 4 + [True])


def test_local_minima():
    (found,) = run(CONFIGS / "local-minima.toml").values()
    left, _, right = np.sort(np.roots([4, 0, -6, 0.5]))
    assert found["theta"] == pytest.approx([left, left, right, right])


def test_underfit_overfit():
    results = run(CONFIGS / "underfit-overfit.toml")
    under, over, chosen = results.values()
    assert over["cost"] < chosen["cost"] < under["cost"]
    first, *_, last = errors = chosen["scores"]["validation"]
    assert min(first, last) > 2 * min(errors)


def test_large_m():
    (found,) = run(CONFIGS / "large-m.toml").values()
    assert found["rows"] == 20_000_000
    assert found["theta"] == pytest.approx([3, 1, -2, 0.5, 4], abs=2e-3)


def test_optimizers():
    (found,) = run(CONFIGS / "optimizers.toml").values()
    assert found["stable_rate"] == pytest.approx(2)
    assert found["axes"]["batch_size"] == [16, 256, None]
    excess = np.array(found["runs"]["excess"], float).reshape(4, 3, 8, 5)
    plain, *others = best = np.nanmin(np.median(excess, axis=-1), axis=-1)
    assert (np.diff(best, axis=1) < 0).all()  # larger batches end lower
    assert all(other[2] < 1e-4 * plain[2] for other in others)


def test_double_descent():
    (found,) = run(CONFIGS / "double-descent.toml").values()
    peak, losses = found["inputs"].index(40), np.median(found["validation"], axis=1)
    assert losses.argmax() == peak
    assert losses[0] > 2 * losses[:peak].min() > 2 * losses[peak:].min()
    assert np.max(found["train"][peak:]) < 1e-15
    generator = Generator(rows=40, inputs=120, condition=1e8, noise=0.2)
    (X, y), (held_out, targets) = generated(generator, 0), generated(generator, 0, 1000)
    missed = held_out[:, :80] @ np.linalg.pinv(X[:, :80]) @ y - targets
    assert found["validation"][-2][0] == pytest.approx(np.mean(missed**2) / 2)


@pytest.mark.parametrize("keys", [{"spectrum": [1, 0.01, 0.1]}, {"condition": 100, "inputs": 3}])
def test_the_generator_has_exactly_its_spectrum_and_signal(keys):
    X, y = generated(Generator(rows=30, noise=0, signal=2, **keys), 1)
    np.testing.assert_allclose(np.linalg.eigvalsh(X.T @ X / 30), [0.01, 0.1, 1])
    np.testing.assert_allclose([y.std(), *X.mean(axis=0)], [2, 0, 0, 0], atol=1e-12)


def test_the_generator_makes_logistic_rows_and_new_ones_to_hold_out():
    generator = Generator(rows=200_000, theta=[0.5, 2], response="logistic")
    X, y = generated(generator, 0)
    chances = 1 / (1 + np.exp(-0.5 - 2 * X[:, 0]))
    assert set(y) == {0, 1}
    for rows in (X[:, 0] < -0.5, X[:, 0] > 0.5):
        assert y[rows].mean() == pytest.approx(chances[rows].mean(), abs=0.01)
    assert not np.isin(generated(generator, 0, 10)[0], X).any()


def test_a_sweep_validates_on_files_in_a_config_and_in_a_command(capsys):
    written("1;2,0\n", "train.csv")
    written("1;1,0\n", "held.csv")
    text = """
        plots = ["validation"]
        data = { file = "train.csv", target = 1, header = false, separator = ";", decimal = "," }
        model.intercept = false
        optimizer.steps = 20
        [sweep]
        learning_rates = [0.1]
        validation = "held.csv"
        optimizers = { mine = {} }
    """
    found = run(written(text))["trial"]["runs"]
    assert (found["optimizer"], found["best_step"]) == (["mine"], [7])  # 2(1 − 0.9⁷) is nearest 1
    assert run("runs/trial-1/config.json", folder="runs/trial-2")["trial"]["runs"] == found
    capsys.readouterr()
    command = (
        "sweep train.csv --target 1 --no-header --separator ; --decimal , --no-intercept "
        "--steps 20 --learning-rates 0.1 --optimizers plain --batch-sizes all --seeds 2 "
        "--validation held.csv --json"
    )
    assert main(command.split()) == 0
    assert json.loads(capsys.readouterr().out)["runs"]["best_step"] == [7, 7]


def test_a_large_generator_streams_and_repeats():
    batches, y = generated(Generator(rows=2**19 + 3, theta=[1, 2, 3, 4, 5], inputs=2, noise=0), 7)
    (_, first), (X, last) = batches()
    assert (y, len(first), len(last)) == (None, 2**19, 3)
    np.testing.assert_allclose(last, 1 + X @ [2, 3] + X**2 @ [4, 5])
    np.testing.assert_array_equal(next(batches())[1], first)


def test_the_resolved_config_repeats_the_run_from_anywhere(monkeypatch, tmp_path):
    (home := Path("my [lab]")).mkdir()
    written("a;b\n1;1,5\n2;2,5\n3;4,5\n4;5\n", home / "part-1.csv")
    text = """
        output = "out"
        seed = 5
        plots = []
        data = { file = "part-*.csv", target = "b", decimal = "," }
        optimizer = { name = "adam", learning_rate = 0.1, steps = 9, batch_size = 2 }
    """
    first = run(written(text, home / "trial.toml"), folder=home / "out/trial-1")
    environment = json.loads((home / "out/trial-1/environment.json").read_text())
    assert environment["versions"]["numpy"] == np.__version__
    written("a;b\n9;9\n", home / "part-2.csv")  # the glob would now match this too
    monkeypatch.chdir(home / "out")
    assert run("trial-1/config.json", folder="trial-2") == first
    assert (first["trial"]["rows"], first["trial"]["steps"]) == (4, 9)


def test_a_run_never_touches_an_earlier_one():
    config = written(POINTS + "plots = []")
    run(config, "--output", "out", folder="out/trial-1")
    written("mine", "out/trial-1/results.json")
    written("mine too", "out/trial-2")
    assert run(config, "--output", "out", folder="out/trial-3")["trial"]["rows"] == 5
    assert Path("out/trial-1/results.json").read_text() == "mine"
    assert Path("out/trial-2").read_text() == "mine too"


def test_an_optimizer_takes_its_settings_in_a_fit_and_a_sweep():
    text = """
        plots = []
        model = { intercept = false }
        [[experiment]]
        name = "one"
        optimizer = { name = "sgd", settings = { momentum = 0.5 }, learning_rate = 0.01, steps = 2 }
        [[experiment]]
        name = "many"
        optimizer = { name = "sgd", settings = { momentum = 0.5 }, steps = 2 }
        sweep = { learning_rates = [0.01, 0.02] }
    """
    results = run(written(POINTS + text))
    first = 0.01 * 35.15 / 5
    expected = first + 0.5 * first + 0.01 * (35.15 - 55 * first) / 5
    assert results["one"]["theta"] == pytest.approx([expected])
    assert results["many"]["thetas"][0] == pytest.approx([expected])


def test_every_named_optimizer_is_in_optax():
    import optax

    assert all(getattr(optax, name)(0.1).update for name in RULES)


def test_the_data_table_has_every_option_of_a_file():
    assert {field.name for field in dataclasses.fields(gdjax.File)[1:]} < set(
        Data.__struct_fields__
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model", "line 1"),
        ("", "exactly one of data"),
        (POINTS + "[model]\ndegre = 2", "unknown key 'model.degre'; nearest: 'model.degree'"),
        (POINTS + "[model]\nlearning_rate = 1", "'optimizer.learning_rate'"),
        (POINTS + "[optimiser]\nsteps = 1", "nearest: 'optimizer'"),
        (POINTS + "[[experiment]]\nname = 'a'\nsed = 1", "nearest: 'seed'"),
        (POINTS + "model.degree = 'two'", "model.degree"),
        (POINTS + "model.degree = -1", "experiment 'trial': degree must be"),
        (POINTS + LATER + "select.degrees = [1, 51] }]", "'b': degree must be from 0 to 50"),
        (POINTS + LATER + "optimizer.steps = 3_000_000_000 }]", "'b': steps must be"),
        (POINTS + "model.loss = 'hubber'", "nearest: 'huber'"),
        (POINTS + "plots = ['bowel']", "nearest: 'bowl'"),
        (POINTS + "name = '../elsewhere'", "name"),
        (POINTS + "experiment = [{ name = 'a' }, { name = 'A' }]", "same name"),
        (POINTS + "optimizer.name = 'adamm'", "nearest: 'adam'"),
        (POINTS + "optimizer.name = 'adam'", "needs a learning_rate"),
        (POINTS + "optimizer = { name = 'lbfgs', settings = { size = 1 } }", "'size'"),
        (POINTS + "optimizer.learning_rate = 1", "largest stable rate"),
        (POINTS + "model.degree = 2\nselect.degrees = [1]", "select sets model.degree"),
        (POINTS + "output = 'trial.toml'", "cannot make a folder"),
        ("data = { file = 'absent.csv', target = 'y' }", "absent.csv: no such file"),
        ("generator = { rows = 5, inputs = 2, theta = [1, 2] }", "theta needs"),
        ("generator = { rows = 5, condition = 10 }", "2 inputs or more"),
        ("generator = { rows = 5, inputs = 3, spectrum = [1, 2] }", "each of 3 inputs"),
        ("generator = { rows = 5, response = 'logistic', noise = 1 }", "no added noise"),
        ("generator.rows = 5\nwidths.inputs = [2]", "a generator with 2 inputs"),
        (POINTS + "sweep = { learning_rates = [1], validation = 5 }", "rows for a generator"),
        (POINTS + "sweep.learning_rates = [1]\nplots = ['validation']", "needs sweep.validation"),
        (POINTS + LATER + "sweep = { learning_rates = [1], optimizers = ['adm'] }}]", "'adam'"),
        (POINTS + LATER + "sweep = { learning_rates = [1], seeds = 0 }}]", "'b': seeds must"),
    ],
)
def test_a_bad_config_is_one_line_and_leaves_no_run(text, message, capsys):
    assert main(["run", written(text + "\n")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not os.path.exists("runs/trial-1")
