import pytest

from wire import fault_points
from wire.fault_points import fault_point, install_handler


@pytest.fixture(autouse=True)
def own_handlers(monkeypatch):
    monkeypatch.setattr(fault_points, "_handlers", dict(fault_points._handlers))


def from_sitecustomize(handler):
    handler.__module__ = "sitecustomize"
    return handler


def test_without_a_handler_a_point_returns_its_value():
    assert fault_point("rank.all_reduce", 1) == 1


def test_a_handler_sees_the_values_of_its_own_point_and_may_replace_them():
    seen = []
    install_handler("rank.all_reduce", from_sitecustomize(lambda rank: seen.append(rank)))
    install_handler("link.write", from_sitecustomize(lambda slices: []))
    assert fault_point("rank.all_reduce", 1) == 1
    assert fault_point("link.write", [slice(0, 8)]) == []
    assert seen == [1]


def test_an_unknown_name_is_an_error_at_both_ends():
    with pytest.raises(ValueError, match="no fault point 'nowhere'"):
        install_handler("nowhere", from_sitecustomize(lambda value: None))
    with pytest.raises(KeyError):
        fault_point("nowhere", 1)


def test_only_a_sitecustomize_can_install_a_handler():
    with pytest.raises(ValueError, match="must be defined in a test's sitecustomize"):
        install_handler("link.write", lambda value: None)
