"""The console's sign-ins, and the indexes and sums that keep its pages quick."""

from alembic import op

revision = "0006"
down_revision = "0005"

TABLES = """
CREATE TABLE skillyard.console_sign_ins (
    hash bytea PRIMARY KEY,
    key_id uuid NOT NULL REFERENCES skillyard.api_keys ON DELETE CASCADE,
    expires_at timestamptz NOT NULL,
    notice text
);
CREATE INDEX console_sign_ins_by_expiry ON skillyard.console_sign_ins (expires_at);

CREATE TABLE skillyard.console_links (
    hash bytea PRIMARY KEY,
    key_id uuid NOT NULL REFERENCES skillyard.api_keys ON DELETE CASCADE,
    expires_at timestamptz NOT NULL
);
CREATE INDEX console_links_by_expiry ON skillyard.console_links (expires_at);

CREATE INDEX calls_in_trouble ON skillyard.calls (id)
    WHERE attempts > 1 OR status IN ('failed', 'outcome_unknown');
CREATE INDEX calls_of_skill_in_trouble ON skillyard.calls (skill, id)
    WHERE attempts > 1 OR status IN ('failed', 'outcome_unknown');
CREATE INDEX calls_of_caller ON skillyard.calls (caller, id);
CREATE INDEX routes_of_caller ON skillyard.routes (caller, created_at);
"""

# The tallies summed over all skills, so that a chart of the platform costs the same with ten or ten thousand.
OVERALL = """
CREATE TABLE skillyard.overall_tallies (
    grain text NOT NULL,
    at timestamptz NOT NULL,
    status text NOT NULL,
    error_code text NOT NULL,
    bucket smallint NOT NULL,
    calls bigint NOT NULL,
    total_ms float8 NOT NULL,
    PRIMARY KEY (grain, at, status, error_code, bucket)
) WITH (fillfactor = 70);

INSERT INTO skillyard.overall_tallies
SELECT grain, at, status, error_code, bucket, sum(calls), sum(total_ms) FROM skillyard.tallies GROUP BY 1, 2, 3, 4, 5;

CREATE FUNCTION skillyard.add_to_overall() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    weight integer := TG_ARGV[0];
BEGIN
    INSERT INTO skillyard.overall_tallies AS o
    SELECT grain, at, status, error_code, bucket, weight * sum(calls), weight * sum(total_ms)
    FROM changed GROUP BY 1, 2, 3, 4, 5 ORDER BY 1, 2, 3, 4, 5
    ON CONFLICT (grain, at, status, error_code, bucket)
    DO UPDATE SET calls = o.calls + excluded.calls, total_ms = o.total_ms + excluded.total_ms;
    IF TG_OP = 'DELETE' THEN
        DELETE FROM skillyard.overall_tallies WHERE calls = 0 AND (grain, at) IN (SELECT grain, at FROM changed);
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER add_inserted AFTER INSERT ON skillyard.tallies REFERENCING NEW TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION skillyard.add_to_overall('1');
CREATE TRIGGER add_updated AFTER UPDATE ON skillyard.tallies REFERENCING NEW TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION skillyard.add_to_overall('1');
CREATE TRIGGER subtract_replaced AFTER UPDATE ON skillyard.tallies REFERENCING OLD TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION skillyard.add_to_overall('-1');
CREATE TRIGGER subtract_deleted AFTER DELETE ON skillyard.tallies REFERENCING OLD TABLE AS changed
FOR EACH STATEMENT EXECUTE FUNCTION skillyard.add_to_overall('-1');

CREATE VIEW skillyard.current_overall_tallies AS
SELECT * FROM skillyard.overall_tallies
UNION ALL
SELECT grain, at, status, error_code, bucket, calls, total_ms FROM skillyard.fresh_tallies;
"""


def upgrade() -> None:
    for statements in (TABLES, OVERALL):
        op.get_bind().exec_driver_sql(statements)
