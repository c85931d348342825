"""Skills' vectors, by model and version id. An orchestrator claims those it computes, so each is computed once.

An empty vector stands for a version that the model cannot read.
"""

from collections.abc import Mapping

from sqlalchemy import ColumnElement, and_, any_, bindparam, select

from skillyard.store.database import Queries
from skillyard.store.tables import embeddings

_CLAIM_SECONDS = 60
_embedding = embeddings.c


async def stored(queries: Queries, model: str, ids: list[int]) -> dict[int, bytes]:
    found = select(_embedding.version_id, _embedding.vector).where(_embedding.vector.is_not(None))
    return {row["version_id"]: row["vector"] for row in await queries.fetch(found.where(_among(model, ids)))}


async def claim(queries: Queries, model: str, ids: list[int]) -> set[int]:
    """Those that nobody has computed or is computing. A claim lapses, in case its holder dies."""
    sql = """
        INSERT INTO embeddings (model, version_id, claimed_at)
        SELECT %(model)s, id, now() FROM unnest(%(ids)s::bigint[]) id ORDER BY id
        ON CONFLICT (model, version_id) DO UPDATE SET claimed_at = now()
        WHERE embeddings.vector IS NULL AND embeddings.claimed_at < now() - make_interval(secs => %(seconds)s)
        RETURNING version_id"""
    rows = await queries.fetch(sql, {"model": model, "ids": ids, "seconds": _CLAIM_SECONDS})
    return {row["version_id"] for row in rows}


async def release(queries: Queries, model: str, ids: list[int]) -> None:
    await queries.fetch(embeddings.delete().where(_among(model, ids), _embedding.vector.is_(None)))


async def save(queries: Queries, model: str, vectors: Mapping[int, bytes]) -> None:
    sql = """
        INSERT INTO embeddings (model, version_id, vector, claimed_at)
        SELECT %(model)s, id, vector, now() FROM unnest(%(ids)s::bigint[], %(vectors)s::bytea[]) AS new (id, vector)
        ORDER BY id
        ON CONFLICT (model, version_id) DO UPDATE SET vector = excluded.vector WHERE embeddings.vector IS NULL"""
    await queries.fetch(sql, {"model": model, "ids": list(vectors), "vectors": list(vectors.values())})


def _among(model: str, ids: list[int]) -> ColumnElement[bool]:
    return and_(_embedding.model == model, _embedding.version_id == any_(bindparam("ids", ids)))
