"""Skills' vectors, and the routing log."""

from alembic import op

revision = "0003"
down_revision = "0002"

TABLES = """
CREATE TABLE skillyard.embeddings (
    model text NOT NULL,
    version_id bigint NOT NULL,
    vector bytea,
    claimed_at timestamptz NOT NULL,
    PRIMARY KEY (model, version_id),
    FOREIGN KEY(version_id) REFERENCES skillyard.skill_versions (id) ON DELETE CASCADE
);

CREATE TABLE skillyard.routes (
    id uuid NOT NULL,
    caller text NOT NULL,
    session_id uuid,
    request_id uuid,
    user_id text,
    query text NOT NULL,
    mode text NOT NULL,
    offered text[] NOT NULL,
    candidates jsonb NOT NULL,
    created_at timestamptz DEFAULT now() NOT NULL,
    correct boolean,
    expected text[],
    comment text,
    feedback_at timestamptz,
    PRIMARY KEY (id)
);
CREATE INDEX routes_in_order ON skillyard.routes (created_at);
CREATE INDEX routes_of_conversation ON skillyard.routes (coalesce(session_id, request_id), created_at);

CREATE TABLE skillyard.route_calls (
    call_id uuid NOT NULL,
    route_id uuid NOT NULL,
    PRIMARY KEY (call_id),
    FOREIGN KEY(route_id) REFERENCES skillyard.routes (id) ON DELETE CASCADE
);
CREATE INDEX route_calls_of_route ON skillyard.route_calls (route_id);

"""

# A call that names no route is matched to one when the view is read, so that calling pays nothing for it.
# Of its conversation's searches in the hour before, it goes to the last that offered its skill, or else the last.
VIEWS = """
CREATE VIEW history.routes AS
SELECT r.id, r.caller, r.session_id, r.request_id, r.user_id, r.query, r.mode, r.offered, r.candidates,
    coalesce(followed.called, '{}') AS called, coalesce(followed.call_ids, '{}') AS call_ids,
    r.correct, r.expected, r.comment, r.feedback_at, r.created_at
FROM skillyard.routes r, LATERAL (
    SELECT array_agg(skill ORDER BY created_at, id) AS called, array_agg(id ORDER BY created_at, id) AS call_ids
    FROM (
        SELECT c.id, c.skill, c.created_at
        FROM skillyard.route_calls link JOIN skillyard.calls c ON c.id = link.call_id
        WHERE link.route_id = r.id
        UNION ALL
        SELECT c.id, c.skill, c.created_at
        FROM (
            SELECT id FROM skillyard.requests WHERE session_id = r.session_id
            UNION ALL
            SELECT r.request_id WHERE r.session_id IS NULL
        ) turn JOIN skillyard.calls c ON c.request_id = turn.id
        WHERE c.parent_id IS NULL AND c.caller = r.caller
            AND c.created_at BETWEEN r.created_at AND r.created_at + interval '1 hour'
            AND CASE
                WHEN (
                    SELECT true FROM skillyard.routes later
                    WHERE coalesce(later.session_id, later.request_id) = coalesce(r.session_id, r.request_id)
                        AND later.caller = r.caller
                        AND later.created_at > r.created_at AND later.created_at <= c.created_at
                        AND (c.skill = ANY(later.offered) OR c.skill <> ALL(r.offered))
                    LIMIT 1
                ) THEN false
                WHEN (SELECT true FROM skillyard.route_calls WHERE call_id = c.id) THEN false
                WHEN c.skill = ANY(r.offered) THEN true
                ELSE NOT EXISTS (
                    SELECT FROM skillyard.routes earlier
                    WHERE coalesce(earlier.session_id, earlier.request_id) = coalesce(r.session_id, r.request_id)
                        AND earlier.caller = r.caller AND c.skill = ANY(earlier.offered)
                        AND earlier.created_at BETWEEN c.created_at - interval '1 hour' AND r.created_at
                )
            END
    ) linked
) followed;
COMMENT ON VIEW history.routes IS 'Every search: what it offered, what was then called, and any feedback.';
"""


def upgrade() -> None:
    connection = op.get_bind()
    connection.exec_driver_sql(TABLES)
    connection.exec_driver_sql(VIEWS)
