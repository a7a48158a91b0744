"""An OpenAI-compatible HTTP server on an engine. It needs the extra `serve`."""

from specdec.serve.server import Server

__all__ = ["Server"]
