"""Commands, replies and heartbeats between two ranks, with the delivery in the hands of the test."""

import pytest

from pd.distributed.channel import RANK_HEARTBEAT_S, RankChannel, RankLost
from pd.distributed.envelope import ENVELOPES
from pd.distributed.messages import Finished
from pd.distributed.transfer_messages import FenceLink, LinkChanged, Listen, ProbeLink
from wire.codec import decode_as, encode
from wire.control import Delivery


class End:
    def __init__(self, other_rank):
        self.posted, self.commands = [], []
        self.delivery = Delivery.QUEUED
        self.channel = RankChannel(other_rank, self._send, lambda *command: self.commands.append(command))

    def deliver_to(self, other):
        while self.posted:
            other.channel.on_envelope(decode_as(ENVELOPES, self.posted.pop(0)))

    def _send(self, envelope):
        self.posted.append(encode(envelope))
        return self.delivery


def test_replies_find_their_commands_in_any_order_and_some_commands_have_many():
    leader, follower, events, probed = End(1), End(0), [], []
    leader.channel.submit(Listen(key="key"), events.append)
    leader.channel.submit(ProbeLink(link="a"), probed.append)
    leader.deliver_to(follower)

    (_, send_event), (probe, reply) = follower.commands
    reply(Finished(error=probe.link))
    changes = [LinkChanged(link="b", is_up=is_up) for is_up in (True, False)]
    for change in changes:
        send_event(change)
    follower.deliver_to(leader)
    assert (events, probed) == (changes, [Finished(error="a")])


def test_no_command_is_run_after_one_that_was_lost():
    leader, follower = End(1), End(0)
    for link in "abc":
        leader.channel.submit(FenceLink(link=link))
    del leader.posted[1]
    with pytest.raises(RankLost, match="a message from rank 0 was lost"):
        leader.deliver_to(follower)
    assert [command.link for command, _ in follower.commands] == ["a"]


def test_a_message_that_cannot_be_sent_ends_the_node_at_the_next_heartbeat():
    leader = End(3)
    leader.delivery = Delivery.DROPPED
    leader.channel.submit(FenceLink(link="a"))
    leader.delivery = Delivery.QUEUED
    with pytest.raises(RankLost, match="rank 3 has gone"):
        leader.channel.heartbeat(30)


def test_only_an_unbroken_silence_ends_the_node():
    leader, follower = End(1), End(0)
    for _ in range(2):
        follower.channel.heartbeat(30)
        follower.deliver_to(leader)
        for _ in range(int(2 / RANK_HEARTBEAT_S)):
            leader.channel.heartbeat(2)
    with pytest.raises(RankLost, match="rank 1 was silent for 2 s"):
        leader.channel.heartbeat(2)
