"""A fake clock, fake processes and a network that misbehaves, all from one seed."""

import heapq
import itertools
import random


class Process:
    """What is due while it is paused happens when it resumes. Nothing happens once it is dead."""

    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.is_alive = True
        self.is_paused = False
        self._backlog = []

    def after(self, delay_s, action, *arguments):
        self.world.at(self.world.now + delay_s, self.run, action, arguments)

    def every(self, period_s, action):
        def repeat():
            action()
            self.after(period_s, repeat)

        self.after(self.world.rng.random() * period_s, repeat)

    def run(self, action, arguments):
        if self.is_paused:
            self._backlog.append((action, arguments))
        elif self.is_alive:
            action(*arguments)

    def pause(self, seconds):
        if not self.is_paused:
            self.is_paused = True
            self.world.at(self.world.now + seconds, self._resume)

    def _resume(self):
        self.is_paused = False
        backlog, self._backlog = self._backlog, []
        for action, arguments in backlog:
            self.run(action, arguments)

    def die(self):
        self.is_alive = False


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.loss = self.duplication = self.straying = 0.0
        self.corruption = self.stalling = 0.0
        self.cut_off = set()
        self._events = []
        self._order = itertools.count()
        self._last_arrivals = {}

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def run_until(self, condition, deadline):
        while not condition():
            self.now, _, action, arguments = heapq.heappop(self._events)
            assert self.now < deadline, "the cluster did not get there in time"
            action(*arguments)

    def run_for(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end

    def send(self, source, target, action, *arguments):
        """Messages keep their order on each connection, but for those that stray and those that are repeated."""
        chance = self.rng.random
        if source in self.cut_off or target in self.cut_off or chance() < self.loss:
            return
        if chance() < self.duplication:
            target.after(self._stray_s(), action, *arguments)
        if chance() < self.straying:
            target.after(self._stray_s(), action, *arguments)
            return

        arrival = max(self.now + 0.02 * chance(), self._last_arrivals.get((source, target), 0))
        self._last_arrivals[source, target] = arrival
        self.at(arrival, target.run, action, arguments)

    def _stray_s(self):
        return self.rng.choice((0.1, 1, 6)) * self.rng.random()
