-- A month of history, the same on every run. Set skillyard.calls to its size first.
-- Turns come in conversations of five. One in three has a parent and three children. Skills are far from
-- equally popular, durations spread over two orders of magnitude, and one call in twenty fails.
SELECT setseed(0.5);

CREATE FUNCTION pg_temp.id_at(moment timestamptz, seed text) RETURNS uuid LANGUAGE sql IMMUTABLE
RETURN (lpad(to_hex((date_part('epoch', moment) * 1000)::bigint), 12, '0') || '7' || left(md5(seed), 19))::uuid;

CREATE TEMP TABLE turns AS
SELECT n, at, pg_temp.id_at(at, 'request' || n) AS id, md5('session' || n / 5)::uuid AS session_id,
    'user-' || n / 5 % 10000 AS user_id, CASE WHEN n % 3 = 0 THEN 4 ELSE 1 END AS calls
FROM (SELECT current_setting('skillyard.calls')::int / 2 AS turns) size, generate_series(0, turns - 1) n,
    LATERAL (SELECT now() - interval '30 days' * (1 - n::float8 / turns) AS at) moment;

INSERT INTO sessions (id, caller, user_id, revision, pins, created_at)
SELECT session_id, 'agent', user_id, 1, '{}', at FROM turns WHERE n % 5 = 0;

INSERT INTO requests (id, caller, session_id, user_id, revision, max_calls, max_depth, deadline_seconds,
    calls_used, created_at)
SELECT id, 'agent', session_id, user_id, 1, 25, 3, 3600, calls, at FROM turns;

CREATE TEMP TABLE drawn AS
SELECT t.*, k, pg_temp.id_at(at, n || '/' || k) AS call_id, pg_temp.id_at(at, n || '/1') AS root_id,
    'skill_' || floor(50 * power(random(), 2)) AS skill,
    interval '20 ms' * power(100, (random() + random()) / 2) AS duration,
    (ARRAY['exception', 'timeout', 'skill_error', 'skill_error', 'crashed'])[1 + floor(random() * 100)] AS code
FROM turns t, generate_series(1, calls) k;

INSERT INTO calls (id, request_id, session_id, parent_id, ancestors, caller, key_id, user_id, skill, version_id,
    version, effects, read_only, traceparent, arguments, arguments_digest, fingerprint, occurrence, status, lane,
    claims, attempts, worker, result, error_code, error, deadline, created_at, started_at, finished_at)
SELECT call_id, d.id, session_id, CASE WHEN k > 1 THEN root_id END,
    CASE WHEN k > 1 THEN ARRAY[root_id] ELSE '{}' END, 'agent', d.id, user_id, skill, v.id, v.version, 'none', true,
    '00-' || md5(n::text) || '-0000000000000001-01', '{"city": "Oslo", "turn": ' || n || '}',
    uuid_send(call_id), uuid_send(call_id), 1, CASE WHEN code IS NULL THEN 'succeeded' ELSE 'failed' END, 'default',
    1, 1, 'worker', CASE WHEN code IS NULL THEN '{"text": "' || repeat(md5(n::text), 6) || '"}' END, code,
    '{"code": "' || code || '", "message": "It failed.", "retryable": false, "details": {}}',
    at + interval '1 hour', at, at + interval '2 ms', at + interval '2 ms' + duration
FROM drawn d JOIN skill_versions v USING (skill) WHERE v.version = '1.0.0' ORDER BY n, k;

INSERT INTO attempts (call_id, number, worker, started_at, finished_at, error_code, log)
SELECT call_id, 1, 'worker', at, at + duration, code, '' FROM drawn;

-- One search to a conversation.
INSERT INTO routes (id, caller, session_id, user_id, query, mode, offered, candidates, created_at)
SELECT id, 'agent', session_id, user_id, 'question ' || n % 700, 'lexical',
    ARRAY[skill, 'skill_1', 'skill_2'], '[]', at - interval '1 second'
FROM drawn WHERE k = 1 AND n % 5 = 0;

-- One call in a hundred has been awaiting approval since the start.
CREATE TEMP TABLE asked AS
SELECT pg_temp.id_at(now(), 'asked' || n) AS id
FROM generate_series(1, current_setting('skillyard.calls')::int / 100) n;

INSERT INTO requests (id, caller, revision, max_calls, max_depth, deadline_seconds, calls_used)
SELECT id, 'agent', 1, 25, 3, 3600, 1 FROM asked;

INSERT INTO calls (id, request_id, ancestors, caller, key_id, skill, version_id, version, effects, read_only,
    traceparent, arguments, arguments_digest, fingerprint, occurrence, status, lane, deadline, run_at)
SELECT a.id, a.id, '{}', 'agent', a.id, skill, v.id, version, 'none', true,
    '00-' || md5(a.id::text) || '-0000000000000001-01', '{"city": "Oslo"}', '', '', 1, 'awaiting_approval',
    'default', now() + interval '1 hour', now() + interval '1 day'
FROM asked a, skill_versions v WHERE skill = 'skill_1' AND version = '1.0.0';

INSERT INTO approvals (call_id, expires_at) SELECT id, now() + interval '1 day' FROM asked;
