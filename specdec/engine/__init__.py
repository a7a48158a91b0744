"""The host side: requests, pages, the prefix cache, scheduling and hand-off."""

from specdec.engine.engine import Engine, Job
from specdec.engine.events import Event, Events
from specdec.engine.handoff import Handoff
from specdec.engine.result import Result

__all__ = ["Engine", "Event", "Events", "Handoff", "Job", "Result"]
