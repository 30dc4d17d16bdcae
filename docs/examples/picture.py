"""Draw the README's picture: python docs/examples/picture.py [PNG]."""

import sys

import numpy as np
from matplotlib import pyplot
from PIL import Image

import gdjax
from gdjax import plot


def main(path="picture.png"):
    _, (left, middle, right) = pyplot.subplots(1, 3, figsize=(12, 3.7), layout="constrained")

    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, 40)
    y = x**3 - 2 * x + rng.normal(0, 0.7, len(x))
    plot.fit(gdjax.fit(x, y, degree=3), x, y, ax=left).set_title("A cubic and its band")

    x, y = [1, 2, 3, 4, 5], [1, 2, 1.3, 3.75, 2.25]
    line = gdjax.fit(x, y, learning_rate=0.15, steps=150, record_every=1)
    plot.contour(line, x, y, ax=middle).set_title("Descent on the cost of a line")

    sweep = gdjax.sweep(x, y, learning_rates=[0.01, 0.15, 0.17], steps=300)
    plot.rates(sweep, ax=right).set_title("Too small, right, too large")
    plot.save(right, path)
    Image.open(path).quantize(128).save(path, optimize=True)  # a palette keeps the file small


if __name__ == "__main__":
    main(*sys.argv[1:])
