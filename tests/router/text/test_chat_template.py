"""System messages are merged only for the templates that would lose one."""

import pytest

from router.errors import RequestError
from router.query import Chat, ConversationMessage, Tool

SHOW = "[{{ message.role[0] }}:{{ message.content }}]"
SCATTERED = (
    ConversationMessage("system", "A"),
    ConversationMessage("system", ""),
    ConversationMessage("user", "hi"),
    ConversationMessage("assistant", "yes"),
    ConversationMessage("system", "B"),
    ConversationMessage("user", "go"),
)


def each(body):
    return "{% for message in messages %}" + body + "{% endfor %}"


def unless(condition, instead=""):
    return each(f"{{% if message.role == 'system' and {condition} %}}{instead}{{% else %}}{SHOW}{{% endif %}}")


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(unless("not loop.first", "{{ raise_exception('too late') }}"), id="refuses"),
        pytest.param(unless("not loop.first"), id="drops"),
        pytest.param(unless("loop.previtem and loop.previtem.role != 'system'"), id="takes only leading ones"),
        pytest.param(unless("tools and not loop.first"), id="drops beside tools"),
    ],
)
def test_system_messages_are_merged_for_a_template_that_would_lose_one(with_template, source):
    model = with_template(source)
    assert model.render(Chat(SCATTERED)) == "[s:A\n\nB][u:hi][a:yes][u:go]"
    assert model.render(Chat(SCATTERED[2:])) == "[s:B][u:hi][a:yes][u:go]"
    assert model.render(Chat(SCATTERED[2:4])) == "[u:hi][a:yes]"


@pytest.mark.parametrize("start", ["", "{{ raise_exception('which persona?') if not persona }}"])
def test_a_template_that_takes_several_gets_them_in_place(with_template, start):
    chat = Chat(SCATTERED, template_variables={"persona": "x"})
    assert with_template(start + each(SHOW)).render(chat) == "[s:A][s:][u:hi][a:yes][s:B][u:go]"


def test_tools_that_are_spelled_out_join_the_merged_message(with_template):
    prompt = with_template(unless("not loop.first")).render(Chat(SCATTERED[2:], (Tool("now"),)))
    assert prompt.startswith('[s:B\n\nYou may call these functions:\n{"name": "now"}')


def test_a_template_that_takes_none_still_says_so(with_template):
    with pytest.raises(RequestError, match="no system role"):
        with_template(unless("true", "{{ raise_exception('no system role') }}")).render(Chat(SCATTERED))
