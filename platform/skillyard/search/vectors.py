"""Skills' vectors in Postgres. An orchestrator claims the ones that it computes, so each is computed once."""

from collections.abc import Mapping

import numpy as np

from skillyard.search.index import Vector
from skillyard.store.database import Database

_CLAIM_SECONDS = 60


async def stored(database: Database, model: str, version_ids: list[int]) -> dict[int, Vector | None]:
    """None stands for a version that the model cannot read."""
    sql = """
        SELECT version_id, vector FROM embeddings
        WHERE model = %(model)s AND version_id = ANY(%(ids)s) AND vector IS NOT NULL"""
    rows = await database.fetch(sql, {"model": model, "ids": version_ids})
    return {row["version_id"]: np.frombuffer(row["vector"], "<f4") if row["vector"] else None for row in rows}


async def claim(database: Database, model: str, version_ids: list[int]) -> set[int]:
    """Those that nobody has computed or is computing. A claim lapses, in case its holder dies."""
    sql = """
        INSERT INTO embeddings (model, version_id, claimed_at)
        SELECT %(model)s, id, now() FROM unnest(%(ids)s::bigint[]) id ORDER BY id
        ON CONFLICT (model, version_id) DO UPDATE SET claimed_at = now()
        WHERE embeddings.vector IS NULL AND embeddings.claimed_at < now() - make_interval(secs => %(seconds)s)
        RETURNING version_id"""
    rows = await database.fetch(sql, {"model": model, "ids": version_ids, "seconds": _CLAIM_SECONDS})
    return {row["version_id"] for row in rows}


async def release(database: Database, model: str, version_ids: list[int]) -> None:
    sql = "DELETE FROM embeddings WHERE model = %(model)s AND version_id = ANY(%(ids)s) AND vector IS NULL"
    await database.fetch(sql, {"model": model, "ids": version_ids})


async def store(database: Database, model: str, vectors: Mapping[int, Vector | None]) -> None:
    sql = """
        INSERT INTO embeddings (model, version_id, vector, claimed_at)
        SELECT %(model)s, id, vector, now() FROM unnest(%(ids)s::bigint[], %(vectors)s::bytea[]) AS new (id, vector)
        ORDER BY id
        ON CONFLICT (model, version_id) DO UPDATE SET vector = excluded.vector WHERE embeddings.vector IS NULL"""
    packed = [b"" if vector is None else vector.astype("<f4").tobytes() for vector in vectors.values()]
    await database.fetch(sql, {"model": model, "ids": list(vectors), "vectors": packed})
