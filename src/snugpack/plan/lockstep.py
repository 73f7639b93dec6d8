"""Sharded processes gather weights together in every forward, and reduce gradients together in every backward.

So all have to make the same sequence of those, although a kept prefix goes backward after the passes that hang from
it. Each makes up the difference with fillers, here in lower case::

    process 0, a prefix with two passes   F F B F B B
    process 1, one pass                   F f B f b b
"""

from collections.abc import Iterable, Sequence


def calls_of(levels: Iterable[int]) -> str:
    """Return the forwards and backwards of passes at these levels, in their order."""
    calls, waiting = "", 0
    for level in levels:
        calls += "B" * (waiting - level) + "F"
        waiting = level + 1
    return calls + "B" * waiting


def with_fillers(own: str, everyones: Sequence[str]) -> str:
    """Return one process's calls with its fillers. All go forward whenever one has to.

    So only a process that has finished needs a filler to go backward, and by then it has sent enough of them forward.
    Those that are left go backward at the end, since ZeRO 3 counts a layer's forwards against its backwards.
    """
    places, result = dict.fromkeys(everyones, 0), ""
    while True:
        wanted = {calls: calls[place : place + 1] for calls, place in places.items()}
        call = max(wanted.values())  # F before B before nothing
        if not call:
            return result + "b" * (result.count("f") - result.count("b"))
        result += call if wanted[own] == call else call.lower()
        for calls in places:
            places[calls] += wanted[calls] == call
