"""The readers of tables, with their roles as keyword arguments."""

from gdjax.data.block import Reading, Roles
from gdjax.data.hosts import alone
from gdjax.io import table


def open_table(source, target, groups=None, gather=alone, **roles):
    roles = Roles(groups=() if groups is None else (groups,), **roles)
    return table.open_table(source, target, roles, gather)


def open_like(source, columns, target=None, unseen="error"):
    return table.open_like(source, columns, Reading(), target, Roles(), unseen)
