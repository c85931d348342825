"""An orchestrator's search. It does nothing, and loads nothing, until the installation uses it."""

import asyncio
import time

import structlog

from skillyard.common.settings import Settings
from skillyard.registry.catalog import FOLLOW_SECONDS, Catalog, Pin
from skillyard.sdk.jsonvalues import abridge, storable
from skillyard.search import prose
from skillyard.search.corpus import Corpus
from skillyard.search.embedder import Embedder
from skillyard.search.selection import Match, SearchContext, Selection, lexical_note
from skillyard.store import routing_log
from skillyard.store.database import Database, until_available

# For this long after the model is first wanted, or new skills arrive, searches wait for their vectors.
_FIRST_PATIENCE_SECONDS = 3
_PATIENCE_SECONDS = 0.25

log = structlog.get_logger()


class Search:
    def __init__(self, settings: Settings, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        self._library = Corpus(catalog)
        self._embedder = Embedder(settings, database, self._library)
        self._wanted = asyncio.Event()
        self._patient_until = 0.0
        self._waited_for = 0

    async def select(
        self,
        audience: SearchContext,
        text: str,
        *,
        limit: int,
        category: str | None = None,
        with_hot: bool = True,
        wait: float = 0,
    ) -> Selection:
        """The hot skills and the best `limit` others or, without `with_hot`, the best `limit` of any kind."""
        self._want()
        library, text = self._library, abridge(storable(text.strip()))
        shelf = await library.shelf(audience.pin)
        await self._let_vectors_arrive(wait)
        query, reason = await self._embedder.query([text, *prose.clauses_of(text)])
        in_view = await library.in_view(shelf, audience, category)
        hot = library.hot(len(in_view)) & with_hot
        ranked = await asyncio.to_thread(library.index.rank, query, in_view, hot, limit)
        found = [Match(shelf.skills[library.versions[slot].name], score) for slot, score in ranked]
        is_settled = not self._embedder.is_catching_up
        if reason:
            return Selection(text, found, "lexical", lexical_note(reason), is_settled)
        note = None if is_settled else "Some skills have no vector yet, and were ranked by their words alone."
        return Selection(text, found, "hybrid", note, is_settled)

    async def run(self) -> None:
        """Where searches are being made, a restarted orchestrator gets ready before its first one."""
        if await until_available(lambda: routing_log.any_in_last_day(self._database)):
            self._want()
        await self._wanted.wait()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._embed())
            group.create_task(self._follow())

    async def _follow(self) -> None:
        """Indexes what is published before a search has to."""
        while True:
            try:
                await until_available(lambda: self._library.shelf(Pin(self._catalog.revision)))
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

    def _want(self) -> None:
        if not self._wanted.is_set():
            self._patient_until = time.monotonic() + _FIRST_PATIENCE_SECONDS
            self._wanted.set()

    async def _let_vectors_arrive(self, wait: float) -> None:
        now = time.monotonic()
        if self._waited_for < (indexed := len(self._library.versions)):
            self._waited_for, self._patient_until = indexed, max(self._patient_until, now + _PATIENCE_SECONDS)
        until = max(self._patient_until, now + wait)
        while self._embedder.is_catching_up and time.monotonic() < until:
            await asyncio.sleep(0.01)
