"""Replies with many prompts and choices, from a decode node that the test plays."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest

from pd.checkpoint.files import ModelFiles
from pd.config.settings import RoutingSettings
from router.errors import RequestError
from router.generation.generation import GenerationService, PromptCompressor
from router.generation.input_processor import InputProcessor, load_defaults
from router.monitor.monitor import Monitor
from router.query import Query
from router.text.model import ModelTokenizer
from tests.support.routers import RouterHarness

SLOTS, MAX_QUEUE = 16, 20
CAPABILITIES = ("seed", "exact", "logprobs", "prompt_logprobs")


async def until(condition):
    async with asyncio.timeout(30):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.002)
    return result


@pytest.fixture
async def rig(tiny, cache, monkeypatch):
    settings, files, story = RoutingSettings(), ModelFiles(str(tiny), cache), RouterHarness(max_queue=MAX_QUEUE)
    model, tokenized, tasks = ModelTokenizer(files, settings), [], []
    encode = model.encode
    monkeypatch.setattr(model, "encode", lambda text, *rest: tokenized.append(text) or encode(text, *rest))
    input_processor = InputProcessor(model, load_defaults(settings, files))
    compression = PromptCompressor(story.cluster.compression, settings.queue_timeout)
    dispatcher, monitor = story.cluster.dispatcher, Monitor(story.cluster, 0)
    service = GenerationService(compression, model.vocabulary, dispatcher, monitor, asyncio.Event())
    story.join("decode", max_requests=SLOTS, pages_total=100_000, capabilities=dict.fromkeys(CAPABILITIES, True))

    async def generate(name, query, deltas):
        async with service.generate(
            name, query, lambda: asyncio.to_thread(input_processor.process, query)
        ) as generation:
            while not generation.is_done:
                deltas += await generation.take(lambda deltas: False)
        return deltas

    def start(prompts, deltas=None, **fields):
        query = Query(tuple(prompts), max_tokens=1, **fields)
        tasks.append(asyncio.create_task(generate(f"reply{len(tasks)}", query, [] if deltas is None else deltas)))
        return tasks[-1]

    def answer(reserves):
        for reserve in reserves:
            story.grant("decode", reserve)
            story.generate("decode", reserve.attempt, 0, 50, "length")
        story.heartbeat("decode")

    yield SimpleNamespace(story=story, dispatcher=dispatcher, start=start, answer=answer, tokenized=tokenized)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize(("prompts", "choices"), [(30, 1), (3, 10)])
async def test_of_lists_that_come_together_one_is_served_and_the_others_are_never_tokenized(rig, prompts, choices):
    first, *others = (rig.start([name] * prompts, n=choices) for name in "abcd")
    await until(lambda: rig.tokenized)
    assert [task.done() and task.exception().status for task in others] == [429] * 3

    def serve():
        assert rig.dispatcher.queued <= MAX_QUEUE
        rig.answer(rig.story.reserves())
        return first.done()

    await until(serve)
    assert sorted(delta.choice for delta in first.result()) == list(range(30))
    assert (set(rig.tokenized), rig.dispatcher.admission.free_capacity) == ({"a"}, MAX_QUEUE)


async def test_a_list_that_could_never_fit_gets_a_400(rig):
    task = rig.start(["a"] * (SLOTS + MAX_QUEUE + 1))
    await until(lambda: task.done() or rig.dispatcher.queued)
    assert task.done()
    with pytest.raises(RequestError, match=r"37 choices.*raise --max-queue") as refusal:
        await task
    assert refusal.value.status == 400


async def test_a_hang_up_frees_the_places_of_choices_that_had_not_started(rig):
    task = rig.start(["a", "b"], n=10)
    await until(rig.story.reserves)
    assert rig.dispatcher.admission.free_capacity == MAX_QUEUE - 18
    task.cancel()
    await until(task.done)
    assert (rig.dispatcher.admission.free_capacity, rig.dispatcher.is_idle) == (MAX_QUEUE, True)


async def test_other_tasks_run_between_the_echoes_of_many_choices(rig):
    deltas, prompt = [], [7] * 3000
    task = rig.start([prompt], deltas, n=12, echo=True, top_logprobs=0)
    echoed = [0]  # in tokens, at each turn of this task
    async with asyncio.timeout(30):
        while not task.done():
            rig.answer(rig.story.reserves())
            await asyncio.sleep(0)
            echoed.append(sum(len(delta.tokens) for delta in deltas))

    assert max(after - before for before, after in pairwise(echoed)) < 3 * len(prompt)
    for choice in range(12):
        assert [token.id for delta in deltas if delta.choice == choice for token in delta.tokens] == [*prompt, 50]
