"""Steepest descent with a line search, for when no learning rate is given."""


import jax
import optax

from gdjax.core.step import Tree

_SEARCH_STATES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)

steepest_descent = optax.chain(optax.scale(-1.0), optax.scale_by_zoom_linesearch(30))


def has_line_search(state: Tree) -> bool:
    def is_search(node: object) -> bool:
        return isinstance(node, _SEARCH_STATES)

    return any(map(is_search, jax.tree.leaves(state, is_search)))
