import pytest

from tests.support.links import Receiver, Writer, options_for


@pytest.fixture
def options(request):
    return options_for(request.param)


@pytest.fixture
def receiver(options):
    receiver = Receiver(options)
    yield receiver
    receiver.listener.close()


@pytest.fixture
def writer(options):
    writer = Writer(options)
    yield writer
    if hasattr(writer, "link"):
        writer.link.close()
