"""The host side: requests, pages, the prefix cache, scheduling and hand-off."""

from specdec.engine.engine import Engine
from specdec.engine.events import Event, Events
from specdec.engine.handoff import Handoff
from specdec.engine.job import Job
from specdec.engine.result import Result, Score

__all__ = ["Engine", "Event", "Events", "Handoff", "Job", "Result", "Score"]
