"""An orchestrator's search. It loads no model and builds no index until it is first used."""

import asyncio
import time

import structlog

from skillyard.common.settings import Settings
from skillyard.registry.catalog import FOLLOW_SECONDS, Catalog
from skillyard.registry.index import Pin
from skillyard.sdk.jsonvalues import abridge, storable
from skillyard.search import prose
from skillyard.search.corpus import Corpus
from skillyard.search.embedder import Embedder
from skillyard.search.selection import Match, SearchContext, Selection, lexical_note
from skillyard.store import routing_log
from skillyard.store.database import Database, until_available

# For this long after the model is first wanted, or new skills arrive, searches wait for their vectors.
_FIRST_WAIT_SECONDS = 3
_WAIT_SECONDS = 0.25

log = structlog.get_logger()


class Search:
    def __init__(self, settings: Settings, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        self._corpus = Corpus(catalog)
        self._embedder = Embedder(settings, database, self._corpus)
        self._started = asyncio.Event()
        self._wait_until = 0.0
        self._waited_for = 0

    async def select(
        self,
        context: SearchContext,
        text: str,
        *,
        limit: int,
        category: str | None = None,
        with_hot: bool = True,
        wait: float = 0,
    ) -> Selection:
        """The hot skills and the best `limit` others or, without `with_hot`, the best `limit` of any kind."""
        self._start()
        corpus, text = self._corpus, abridge(storable(text.strip()))
        snapshot = await corpus.snapshot(context.pin)
        await self._wait_for_vectors(wait)
        query, reason = await self._embedder.query([text, *prose.clauses_of(text)])
        in_view = await corpus.in_view(snapshot, context, category)
        hot = corpus.hot(len(in_view)) & with_hot
        ranked = await asyncio.to_thread(corpus.index.rank, query, in_view, hot, limit)
        found = [Match(snapshot.skills[corpus.versions[slot].name], score) for slot, score in ranked]
        is_settled = not self._embedder.is_catching_up
        if reason:
            return Selection(text, found, "lexical", lexical_note(reason), is_settled)
        note = None if is_settled else "Some skills have no vector yet, and were ranked by their words alone."
        return Selection(text, found, "hybrid", note, is_settled)

    async def run(self) -> None:
        """Starts at once if there was a search in the last day, so that a restart does not slow the next one."""
        if await until_available(lambda: routing_log.any_in_last_day(self._database)):
            self._start()
        await self._started.wait()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._embed())
            group.create_task(self._follow())

    async def _follow(self) -> None:
        """Indexes what is published before a search has to."""
        while True:
            try:
                await until_available(lambda: self._corpus.snapshot(Pin(self._catalog.revision)))
            except Exception:  # Calls must go on, whatever becomes of search.
                log.exception("indexing_failed")
                await asyncio.sleep(60)
            await asyncio.sleep(FOLLOW_SECONDS)

    async def _embed(self) -> None:
        try:
            await self._embedder.run()
        except Exception as error:
            log.exception("embedding_stopped")
            self._embedder.fail(error)

    def _start(self) -> None:
        if not self._started.is_set():
            self._wait_until = time.monotonic() + _FIRST_WAIT_SECONDS
            self._started.set()

    async def _wait_for_vectors(self, wait: float) -> None:
        now = time.monotonic()
        if self._waited_for < (indexed := len(self._corpus.versions)):
            self._waited_for, self._wait_until = indexed, max(self._wait_until, now + _WAIT_SECONDS)
        until = max(self._wait_until, now + wait)
        while self._embedder.is_catching_up and time.monotonic() < until:
            await asyncio.sleep(0.01)
