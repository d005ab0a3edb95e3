import pytest

from pd.distributed.channel import RANK_HEARTBEAT_S, RankChannel, RankLost
from pd.distributed.envelope import ENVELOPES
from pd.distributed.messages import Finished
from pd.distributed.transfer_messages import FenceLink, LinkChanged, Listen, ProbeLink
from wire.codec import decode_as, encode
from wire.control import Delivery


class End:
    def __init__(self, other_rank):
        self.posted, self.orders = [], []
        self.delivery = Delivery.QUEUED
        self.line = RankChannel(other_rank, self._send, lambda *order: self.orders.append(order))

    def deliver_to(self, other):
        while self.posted:
            other.line.take(decode_as(ENVELOPES, self.posted.pop(0)))

    def _send(self, letter):
        self.posted.append(encode(letter))
        return self.delivery


def test_answers_find_their_orders_in_any_order_and_some_orders_have_many():
    leader, follower, events, probed = End(1), End(0), [], []
    leader.line.submit(Listen(key="key"), events.append)
    leader.line.submit(ProbeLink(link="a"), probed.append)
    leader.deliver_to(follower)

    (_, tell), (probe, answer) = follower.orders
    answer(Finished(error=probe.link))
    changes = [LinkChanged(link="b", is_up=is_up) for is_up in (True, False)]
    for change in changes:
        tell(change)
    follower.deliver_to(leader)
    assert (events, probed) == (changes, [Finished(error="a")])


def test_no_order_is_taken_after_one_that_was_lost():
    leader, follower = End(1), End(0)
    for link in "abc":
        leader.line.submit(FenceLink(link=link))
    del leader.posted[1]
    with pytest.raises(RankLost, match="a message from rank 0 was lost"):
        leader.deliver_to(follower)
    assert [order.link for order, _ in follower.orders] == ["a"]


def test_a_letter_that_cannot_be_sent_ends_the_node_at_the_next_pulse():
    leader = End(3)
    leader.delivery = Delivery.DROPPED
    leader.line.submit(FenceLink(link="a"))
    leader.delivery = Delivery.QUEUED
    with pytest.raises(RankLost, match="rank 3 has gone"):
        leader.line.heartbeat(30)


def test_only_an_unbroken_silence_ends_the_node():
    leader, follower = End(1), End(0)
    for _ in range(2):
        follower.line.heartbeat(30)
        follower.deliver_to(leader)
        for _ in range(int(2 / RANK_HEARTBEAT_S)):
            leader.line.heartbeat(2)
    with pytest.raises(RankLost, match="rank 1 was silent for 2 s"):
        leader.line.heartbeat(2)
