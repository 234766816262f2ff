"""Mailboxes of arrays and of objects."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import pytest
from jobs import job

import unicomm
from unicomm import InvalidArgument, Mailbox, Team


@job("3", "2+1")
def test_items_arrive_in_order_and_handlers_send_more(world: Team) -> None:
    me, size = world.rank, world.size
    mailbox, seen = Mailbox(world, "i4"), dict[int, list[int]]()
    long = np.arange(400_000, dtype="i4")[::2]
    for _ in range(2):
        seen.clear()
        with mailbox.phase(lambda items, source: seen.setdefault(source, []).extend(items.tolist())):
            for to in range(size):
                for number in range(3000):
                    mailbox.send(number + me, to)
                for items in [], [7, to], long:
                    mailbox.send(items, to)
        assert seen == {it: [*range(it, it + 3000), 7, me, *long.tolist()] for it in range(size)}

    objects, ends = Mailbox.for_objects(world), []

    def pass_on(path: list[int], source: int) -> None:
        assert path[-1] == source
        objects.send([*path, me], (me + 1) % size) if len(path) < 7 else ends.append(path)

    with objects.phase(pass_on):
        objects.send([me], (me + 1) % size)
    assert ends == [[(me - 1 + hop) % size for hop in range(7)]]

    records, got = Mailbox(world, "f4,u1"), []
    with records.phase(lambda items, _: got.extend(items.tolist())):
        records.send((0.5, me), (me + 1) % size)
    assert got == [(0.5, (me - 1) % size)]
    world.finalize()


@job("2", "1+1")
def test_misuse_and_failures(world: Team) -> None:
    me = world.rank
    for dtype, message in (object, "for_objects"), ("no", "no type"), (["f4", "i4"][me], "float32.*int32"):
        with pytest.raises(InvalidArgument, match=message):
            Mailbox(world, dtype)
    mailbox, refused = Mailbox(world, "f8"), []

    def refuses(message: str, call: Any, *arguments: Any) -> None:
        with pytest.raises(InvalidArgument, match=message):
            call(*arguments)
        refused.append(message)

    def handler(_items: Any, _source: int) -> None:
        refuses("can only send", mailbox.phase(handler).__enter__)
        (thread := threading.Thread(target=refuses, args=("second thread", mailbox.send, 1, 0))).start()
        thread.join()

    refuses("no phase", mailbox.send, 1, 0)
    with mailbox.phase(handler):
        refuses("end that one first", mailbox.phase(handler).__enter__)
        refuses("no rank 2", mailbox.send, 1, 2)
        refuses("of int64", mailbox.send, np.arange(2), 0)
        refuses("cannot be sent", mailbox.send, "one", 0)
        mailbox.send(1, me)
    assert len(refused) == 7

    with pytest.raises(unicomm.PeerLost if me else ZeroDivisionError), mailbox.phase(lambda *_: 1 // 0):
        mailbox.send(1, 0)
    with pytest.raises(unicomm.Unusable, match="has ended"), mailbox.phase(handler):
        mailbox.send(1, 0)
    with pytest.raises(unicomm.PeerLost if me else KeyError), Mailbox(world, "f8").phase(handler):
        if me == 0:
            raise KeyError
    world.finalize()
