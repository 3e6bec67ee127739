"""A module of the user's own, which is in no package index."""

SCALE = 100


def scaled(rows):
    from helpers.units import in_thousands

    return in_thousands(rows) / SCALE
