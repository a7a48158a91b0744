"""The model that is served, as requests see it."""

import time

from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.serve.bodies import Body, ChatBody, CompletionBody
from specdec.serve.errors import Failure
from specdec.serve.orders import chat_order, completion_order
from specdec.serve.replies import ChatReply, CompletionReply, Reply
from specdec.serve.spelling import Spelling
from specdec.text.chat import ChatOptions


class Model:
    """From a body to its order and the maker of its reply. It is safe in any thread."""

    def __init__(self, engine: Engine, name: str, root: str, defaults: ChatOptions):
        if engine.tokenizer is None:
            raise SpecdecError("a server needs a tokenizer, and the model has none that loads")
        self._engine, self._tokenizer, self._defaults = engine, engine.tokenizer, defaults
        self._name, self._spelling = name, Spelling(engine.tokenizer)
        if getattr(engine.tokenizer.inner, "response_template", None):
            try:
                engine.tokenizer.inner.get_response_parser(prefix="")
            except ValueError as error:
                raise SpecdecError(f"the response template is not valid: {error}") from None
        self.card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "specdec",
            "root": root,
            "max_model_len": engine.longest_request,
        }

    def completion(self, data: bytes) -> Reply:
        body = self._for_this(CompletionBody.read(data))
        order = completion_order(body, self._engine, self._tokenizer)
        return CompletionReply(body, order, self._name, self._spelling)

    def chat(self, data: bytes) -> Reply:
        body = self._for_this(ChatBody.read(data))
        order = chat_order(body, self._engine, self._tokenizer, self._defaults)
        return ChatReply(body, order, self._name, self._spelling, self._tokenizer)

    def check_name(self, name: str) -> None:
        if name != self._name:
            raise Failure(404, f"the only model here is {self._name}", "model", "model_not_found")

    def _for_this[B: Body](self, body: B) -> B:
        self.check_name(body.model or self._name)
        return body
