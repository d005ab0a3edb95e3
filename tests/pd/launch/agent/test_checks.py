"""What an agent says about the address that its host is to bind."""

import socket

import pytest

from pd.errors import StartupError
from pd.launch.agent.checks import check_addresses
from pd.launch.messages import MemberSpec, PortSpec


def router_at(address):
    port = PortSpec(number=8001, key="control_port", bind=address)
    return (MemberSpec(name="router-0", role="router", ports=(port,), variables={}),)


@pytest.fixture
def names(monkeypatch):
    """A stand-in for the host's resolver."""
    known = {"node-1": "127.0.1.1", "localhost": "127.0.0.1"}

    def look_up(name):
        if name.replace(".", "").isdigit():
            return name
        if name not in known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return known[name]

    monkeypatch.setattr(socket, "gethostbyname", look_up)


def test_an_address_behind_nat_is_refused_with_the_keys_that_mend_it(names):
    with pytest.raises(StartupError, match=r"203\.0\.113\.7 is not an address of this host.*NAT.*cluster_host"):
        check_addresses(router_at("203.0.113.7"), has_other_hosts=True)


def test_a_name_that_the_host_does_not_know_is_refused(names):
    with pytest.raises(StartupError, match=r"cannot look up node-2.*advertise_host"):
        check_addresses(router_at("node-2"), has_other_hosts=True)


def test_a_name_that_means_loopback_on_its_own_host_serves_only_a_cluster_of_one_host(names):
    check_addresses(router_at("node-1"), has_other_hosts=False)
    with pytest.raises(StartupError, match=r"node-1 means 127\.0\.1\.1 on this host.*advertise_host"):
        check_addresses(router_at("node-1"), has_other_hosts=True)


@pytest.mark.parametrize("address", ["0.0.0.0", "127.0.0.2", "localhost"])
def test_every_address_and_loopback_are_taken_as_meant(names, address):
    check_addresses(router_at(address), has_other_hosts=True)
