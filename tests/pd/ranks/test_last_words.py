"""A rank that is slow to read still learns why the other has gone. The sockets are real."""

import asyncio
import contextlib
import time

import pytest

from pd.distributed.channel import RANK_HEARTBEAT_S, RankChannel
from pd.distributed.envelope import ENVELOPES, Envelope
from pd.distributed.follower import FollowerRank
from pd.distributed.leader import LeaderRank
from pd.distributed.messages import Join
from pd.distributed.rank_info import RankInfo
from wire.control import ControlClient, ControlServer

JOIN = Join(rank=1, host="here", pid=1, terms={}, pages=1)
NO_WORD = object()


def place(rank, leader):
    return RankInfo("decode", rank, 2, range(rank, rank + 1), leader)


def leave_unnoticed(line, socket, cause):
    """The event loop stands still until the connection is closed and a pulse is due."""
    if cause is not NO_WORD:
        line.leave(cause)
    socket.close(5)
    time.sleep(RANK_HEARTBEAT_S)


async def error_of(life):
    try:
        await asyncio.wait_for(life, 20)
    except ExceptionGroup as errors:
        return str(errors.exceptions[0])


@pytest.mark.parametrize(
    ("pulses", "cause", "error"),
    [(0, "refused", "refused"), (3, "failed", "failed"), (3, None, None), (3, NO_WORD, "rank 0 has gone")],
    ids=["refused", "failed", "drained", "killed"],
)
async def test_a_follower_ends_as_rank_0_said(pulses, cause, error):
    server = ControlServer("127.0.0.1", 0, "secret")

    async def follow():
        follower = FollowerRank(place(1, server.address), 30, ["secret"], print)
        async with follower.together():
            await follower.follow(JOIN)

    life, letters = asyncio.create_task(follow()), server.receive_as(ENVELOPES)
    peer, _ = await anext(letters)
    line = RankChannel(1, lambda letter: server.send(peer, letter), print)
    if pulses:
        line.heartbeat(30)
        while not (await anext(letters))[1].number:  # until it has stopped knocking
            pass
    for _ in range(pulses):
        line.heartbeat(30)
    leave_unnoticed(line, server, cause)
    assert await error_of(life) == error


@pytest.mark.parametrize(("cause", "error"), [("failed", "failed"), (NO_WORD, "rank 1 has gone")])
async def test_rank_0_ends_with_the_cause_that_a_follower_gave(cause, error):
    leader = LeaderRank(place(0, "127.0.0.1:0"), 30, "secret")

    async def lead():
        async with leader.together():
            client = ControlClient(leader._server.address, "me", ["secret"], queue_while_down=True)
            client.send(Envelope(body=JOIN))
            async with contextlib.aclosing(client.receive_as(ENVELOPES)) as letters:
                await anext(letters)
            line = RankChannel(0, client.send, print)
            for _ in range(3):
                line.heartbeat(30)
            leave_unnoticed(line, client, cause)
            await asyncio.Event().wait()

    assert await error_of(lead()) == error
