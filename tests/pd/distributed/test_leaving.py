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

JOIN = Join(rank=1, host="here", pid=1, shared_config={}, pages=1)
NO_LEAVE = object()


def rank_info(rank, leader):
    return RankInfo("decode", rank, 2, range(rank, rank + 1), leader)


def leave_unnoticed(channel, socket, cause):
    """Blocks the event loop until the connection is closed and a heartbeat is due."""
    if cause is not NO_LEAVE:
        channel.leave(cause)
    socket.close(5)
    time.sleep(RANK_HEARTBEAT_S)


async def error_of(running):
    try:
        await asyncio.wait_for(running, 20)
    except ExceptionGroup as errors:
        return str(errors.exceptions[0])


@pytest.mark.parametrize(
    ("heartbeats", "cause", "error"),
    [(0, "refused", "refused"), (3, "failed", "failed"), (3, None, None), (3, NO_LEAVE, "rank 0 has gone")],
    ids=["refused", "failed", "drained", "killed"],
)
async def test_a_follower_ends_as_rank_0_said(heartbeats, cause, error):
    server = ControlServer("127.0.0.1", 0, "secret")

    async def follow():
        follower = FollowerRank(rank_info(1, server.address), 30, ["secret"], print)
        async with follower.connected():
            await follower.follow(JOIN)

    running = asyncio.create_task(follow())
    envelopes = server.receive_as(ENVELOPES)
    peer, _ = await anext(envelopes)
    channel = RankChannel(1, lambda envelope: server.send(peer, envelope), print)
    if heartbeats:
        channel.heartbeat(30)
        while not (await anext(envelopes))[1].number:  # until it has stopped sending Join
            pass
    for _ in range(heartbeats):
        channel.heartbeat(30)
    leave_unnoticed(channel, server, cause)
    assert await error_of(running) == error


@pytest.mark.parametrize(("cause", "error"), [("failed", "failed"), (NO_LEAVE, "rank 1 has gone")])
async def test_rank_0_ends_with_the_cause_that_a_follower_gave(cause, error):
    leader = LeaderRank(rank_info(0, "127.0.0.1:0"), 30, "secret")

    async def lead():
        async with leader.connected():
            client = ControlClient(leader._server.address, "me", ["secret"], queue_while_down=True)
            client.send(Envelope(body=JOIN))
            async with contextlib.aclosing(client.receive_as(ENVELOPES)) as envelopes:
                await anext(envelopes)
            channel = RankChannel(0, client.send, print)
            for _ in range(3):
                channel.heartbeat(30)
            leave_unnoticed(channel, client, cause)
            await asyncio.Event().wait()

    assert await error_of(lead()) == error
