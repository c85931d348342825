--
-- PostgreSQL database dump
--


-- Dumped from database version 18.6
-- Dumped by pg_dump version 18.6

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET transaction_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: history; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA history;


--
-- Name: skillyard; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA skillyard;


--
-- Name: as_jsonb(text); Type: FUNCTION; Schema: history; Owner: -
--

CREATE FUNCTION history.as_jsonb(exact text) RETURNS jsonb
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN (replace(replace(exact, '\\'::text, '\u005c'::text), '\u0000'::text, '\ufffd'::text))::jsonb;


--
-- Name: failure_class(text); Type: FUNCTION; Schema: history; Owner: -
--

CREATE FUNCTION history.failure_class(error_code text) RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN CASE WHEN (error_code = ANY (ARRAY['invalid_arguments'::text, 'skill_error'::text, 'idempotency_conflict'::text])) THEN 'bad_arguments'::text WHEN (error_code = ANY (ARRAY['unknown_skill'::text, 'skill_disabled'::text])) THEN 'unknown_skill'::text WHEN (error_code = ANY (ARRAY['timeout'::text, 'deadline_exceeded'::text])) THEN 'timeout'::text WHEN (error_code = ANY (ARRAY['forbidden'::text, 'undeclared_call'::text, 'approval_denied'::text, 'approval_expired'::text])) THEN 'permission'::text WHEN (error_code = ANY (ARRAY['budget_exceeded'::text, 'depth_exceeded'::text, 'repeated_call'::text, 'rate_limited'::text, 'overloaded'::text, 'unresolved_outcome'::text])) THEN 'limit'::text WHEN (error_code = ANY (ARRAY['exception'::text, 'invalid_output'::text, 'crashed'::text, 'out_of_memory'::text, 'replay_mismatch'::text, 'circuit_open'::text])) THEN 'skill_fault'::text WHEN (error_code = 'worker_lost'::text) THEN 'platform'::text ELSE NULL::text END;


--
-- Name: bucket(double precision); Type: FUNCTION; Schema: skillyard; Owner: -
--

CREATE FUNCTION skillyard.bucket(ms double precision) RETURNS smallint
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN (CASE WHEN (ms IS NULL) THEN ('-1'::integer)::double precision ELSE ceil((((16)::double precision * ln(GREATEST((ms * (16)::double precision), (1)::double precision))) / ln((2)::double precision))) END)::smallint;


--
-- Name: counts_against_sla(text); Type: FUNCTION; Schema: skillyard; Owner: -
--

CREATE FUNCTION skillyard.counts_against_sla(error_code text) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN COALESCE((history.failure_class(error_code) = ANY (ARRAY['timeout'::text, 'skill_fault'::text, 'platform'::text])), false);


--
-- Name: note_ending(); Type: FUNCTION; Schema: skillyard; Owner: -
--

CREATE FUNCTION skillyard.note_ending() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF OLD.finished_at IS NOT NULL THEN
        INSERT INTO skillyard.endings VALUES (OLD.id, -1, false, OLD.skill, OLD.version, OLD.lane,
            OLD.status, OLD.error_code, OLD.created_at, OLD.started_at, OLD.finished_at);
    END IF;
    INSERT INTO skillyard.endings VALUES (NEW.id, 1, OLD.finished_at IS NULL, NEW.skill, NEW.version, NEW.lane,
        NEW.status, NEW.error_code, NEW.created_at, NEW.started_at, NEW.finished_at);
    RETURN NULL;
END $$;


SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: alerts; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.alerts (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    kind text NOT NULL,
    subject text NOT NULL,
    skill text,
    owner text,
    summary text NOT NULL,
    details jsonb NOT NULL,
    since timestamp with time zone DEFAULT now() NOT NULL,
    fired_at timestamp with time zone,
    recovered_at timestamp with time zone
);


--
-- Name: outbox; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.outbox (
    id bigint NOT NULL,
    alert_id uuid NOT NULL,
    event text NOT NULL,
    body text NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    due_at timestamp with time zone,
    delivered_at timestamp with time zone,
    problem text
);


--
-- Name: alerts; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.alerts AS
 SELECT a.id,
    a.kind,
    a.subject,
    a.skill,
    a.owner,
    a.summary,
    a.details,
    a.since,
    a.fired_at,
    a.recovered_at,
    o.delivered_at,
    o.problem AS delivery_problem
   FROM (skillyard.alerts a
     LEFT JOIN skillyard.outbox o ON (((o.alert_id = a.id) AND (o.event = 'firing'::text))))
  WHERE (a.fired_at IS NOT NULL);


--
-- Name: VIEW alerts; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.alerts IS 'Every alert that has fired, and whether it has recovered.';


--
-- Name: COLUMN alerts.id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.id IS 'The alert_id of its webhook messages.';


--
-- Name: COLUMN alerts.kind; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.kind IS 'sla, approval, unknown_outcome or no_worker.';


--
-- Name: COLUMN alerts.subject; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.subject IS 'The skill, call or queue that it is about.';


--
-- Name: COLUMN alerts.skill; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.skill IS 'The name of the skill.';


--
-- Name: COLUMN alerts.owner; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.owner IS 'The owner named in the manifest.';


--
-- Name: COLUMN alerts.summary; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.summary IS 'What was wrong when it fired.';


--
-- Name: COLUMN alerts.details; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.details IS 'The figures and ids that went with it.';


--
-- Name: COLUMN alerts.since; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.since IS 'When the trouble was first seen.';


--
-- Name: COLUMN alerts.fired_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.fired_at IS 'When it had lasted long enough to alert.';


--
-- Name: COLUMN alerts.recovered_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.recovered_at IS 'When it ended. NULL while it lasts.';


--
-- Name: COLUMN alerts.delivered_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.delivered_at IS 'When the webhook took the alert. NULL if it has not, or none is set.';


--
-- Name: COLUMN alerts.delivery_problem; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.alerts.delivery_problem IS 'Why the last try at that failed.';


--
-- Name: approvals; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.approvals (
    call_id uuid NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    decision text,
    decided_by text,
    decided_at timestamp with time zone,
    reason text,
    original_arguments text
);


--
-- Name: calls; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.calls (
    id uuid NOT NULL,
    request_id uuid NOT NULL,
    session_id uuid,
    parent_id uuid,
    ancestors uuid[] NOT NULL,
    caller text NOT NULL,
    key_id uuid NOT NULL,
    user_id text,
    skill text NOT NULL,
    version_id bigint,
    version text,
    effects text,
    read_only boolean NOT NULL,
    timeout_seconds double precision,
    traceparent text NOT NULL,
    step text,
    undoes uuid,
    arguments text,
    secrets text,
    repairs text[],
    arguments_digest bytea NOT NULL,
    fingerprint bytea NOT NULL,
    occurrence integer NOT NULL,
    idempotency_key text,
    cache_key bytea,
    status text NOT NULL,
    lane text,
    limited boolean DEFAULT false NOT NULL,
    held_for text,
    awaited integer,
    run_at timestamp with time zone,
    published_at timestamp with time zone,
    start_by timestamp with time zone,
    deadline timestamp with time zone,
    progress text,
    undoing text,
    held_outcome text,
    claims integer DEFAULT 0 NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    worker text,
    resuming boolean DEFAULT false NOT NULL,
    code_started boolean DEFAULT false NOT NULL,
    cut_off boolean DEFAULT false NOT NULL,
    claimed_at timestamp with time zone,
    lease_until timestamp with time zone,
    stops_by timestamp with time zone,
    result text,
    error_code text,
    error text,
    stale boolean DEFAULT false NOT NULL,
    cached boolean DEFAULT false NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    started_at timestamp with time zone,
    finished_at timestamp with time zone,
    CONSTRAINT ended_calls_are_stamped_and_hold_no_secrets CHECK (
CASE
    WHEN (finished_at IS NULL) THEN (status = ANY (ARRAY['queued'::text, 'running'::text, 'waiting'::text, 'awaiting_approval'::text]))
    ELSE ((status = ANY (ARRAY['succeeded'::text, 'failed'::text, 'rejected'::text, 'cancelled'::text, 'outcome_unknown'::text])) AND (secrets IS NULL))
END),
    CONSTRAINT ended_calls_have_a_result_or_an_error CHECK ((((status = 'succeeded'::text) = (result IS NOT NULL)) AND (((finished_at IS NOT NULL) AND (status <> 'succeeded'::text)) = (error IS NOT NULL)))),
    CONSTRAINT rejected_calls_never_ran CHECK (((status <> 'rejected'::text) OR (attempts = 0))),
    CONSTRAINT running_calls_hold_a_lease CHECK (((status = 'running'::text) = (lease_until IS NOT NULL))),
    CONSTRAINT undoing_calls_hold_their_outcome CHECK ((((held_outcome IS NOT NULL) = COALESCE((undoing = ANY (ARRAY['under_way'::text, 'paused'::text])), false)) AND ((held_outcome IS NULL) OR (status = ANY (ARRAY['waiting'::text, 'outcome_unknown'::text])))))
);


--
-- Name: approvals; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.approvals AS
 SELECT a.call_id,
    c.request_id,
    c.caller,
    c.user_id,
    c.skill,
    c.version,
    history.as_jsonb(c.arguments) AS arguments,
    history.as_jsonb(a.original_arguments) AS original_arguments,
    c.created_at AS requested_at,
    a.expires_at,
    a.decision,
    a.decided_by,
    a.decided_at,
    a.reason
   FROM (skillyard.approvals a
     JOIN skillyard.calls c ON ((c.id = a.call_id)));


--
-- Name: VIEW approvals; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.approvals IS 'Every call that waited for a person, and what was decided.';


--
-- Name: COLUMN approvals.call_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.call_id IS 'The call: history.calls.id.';


--
-- Name: COLUMN approvals.request_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.request_id IS 'The user turn: history.requests.id.';


--
-- Name: COLUMN approvals.caller; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.caller IS 'The name on the API key.';


--
-- Name: COLUMN approvals.user_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.user_id IS 'The end user, as the caller named them.';


--
-- Name: COLUMN approvals.skill; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.skill IS 'The name of the skill.';


--
-- Name: COLUMN approvals.version; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.version IS 'The version of the skill.';


--
-- Name: COLUMN approvals.arguments; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.arguments IS 'As they stand, after any edit.';


--
-- Name: COLUMN approvals.original_arguments; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.original_arguments IS 'As they were before an edit. NULL if there was none.';


--
-- Name: COLUMN approvals.requested_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.requested_at IS 'When it began to wait.';


--
-- Name: COLUMN approvals.expires_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.expires_at IS 'When the wait runs out.';


--
-- Name: COLUMN approvals.decision; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.decision IS 'approved, denied, expired or withdrawn. NULL while it waits.';


--
-- Name: COLUMN approvals.decided_by; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.decided_by IS 'The name on the key that decided.';


--
-- Name: COLUMN approvals.decided_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.decided_at IS 'When it was decided.';


--
-- Name: COLUMN approvals.reason; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.approvals.reason IS 'Given with a denial.';


--
-- Name: attempts; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.attempts (
    call_id uuid NOT NULL,
    number integer NOT NULL,
    worker text NOT NULL,
    started_at timestamp with time zone NOT NULL,
    finished_at timestamp with time zone,
    error_code text,
    traceback text,
    log text NOT NULL
);


--
-- Name: attempts; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.attempts AS
 SELECT a.call_id,
    a.number,
    a.worker,
    a.started_at,
    COALESCE(a.finished_at, c.finished_at) AS finished_at,
    a.error_code,
    a.traceback,
    a.log
   FROM (skillyard.attempts a
     JOIN skillyard.calls c ON ((c.id = a.call_id)))
UNION ALL
 SELECT c.id AS call_id,
    c.attempts AS number,
    c.worker,
    c.claimed_at AS started_at,
    NULL::timestamp with time zone AS finished_at,
    NULL::text AS error_code,
    NULL::text AS traceback,
    ''::text AS log
   FROM skillyard.calls c
  WHERE ((c.status = 'running'::text) AND (c.finished_at IS NULL) AND (NOT (EXISTS ( SELECT
           FROM skillyard.attempts
          WHERE ((attempts.call_id = c.id) AND (attempts.number = c.attempts))))));


--
-- Name: VIEW attempts; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.attempts IS 'Every try at a call, with its traceback and what it logged or printed.';


--
-- Name: COLUMN attempts.call_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.attempts.call_id IS 'The call: history.calls.id.';


--
-- Name: COLUMN attempts.number; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.attempts.number IS '1 for the first try.';


--
-- Name: COLUMN attempts.worker; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.attempts.worker IS 'The worker that last ran it.';


--
-- Name: COLUMN attempts.started_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.attempts.started_at IS 'When it began.';


--
-- Name: COLUMN attempts.finished_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.attempts.finished_at IS 'When it ended. NULL while it runs or waits.';


--
-- Name: COLUMN attempts.error_code; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.attempts.error_code IS 'Why it failed. NULL if it did not.';


--
-- Name: COLUMN attempts.traceback; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.attempts.traceback IS 'Of an unexpected exception.';


--
-- Name: COLUMN attempts.log; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.attempts.log IS 'What it logged and printed. Of a long log, the head and the tail.';


--
-- Name: audit; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.audit (
    id bigint NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    actor text NOT NULL,
    action text NOT NULL,
    subject text NOT NULL,
    details jsonb NOT NULL,
    revision bigint
);


--
-- Name: audit; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.audit AS
 SELECT id,
    created_at,
    actor,
    action,
    subject,
    details,
    revision
   FROM skillyard.audit;


--
-- Name: VIEW audit; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.audit IS 'Every change to the registry and to API keys, and who made it.';


--
-- Name: COLUMN audit.id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.audit.id IS 'Rises with each entry.';


--
-- Name: COLUMN audit.created_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.audit.created_at IS 'When it was made.';


--
-- Name: COLUMN audit.actor; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.audit.actor IS 'Who made the change.';


--
-- Name: COLUMN audit.action; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.audit.action IS 'What they did.';


--
-- Name: COLUMN audit.subject; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.audit.subject IS 'The skill, caller or call that they did it to.';


--
-- Name: COLUMN audit.details; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.audit.details IS 'What changed.';


--
-- Name: COLUMN audit.revision; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.audit.revision IS 'The revision of the registry that it made, if any.';


--
-- Name: calls; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.calls AS
 SELECT id,
    request_id,
    session_id,
    user_id,
    caller,
    parent_id,
    (cardinality(ancestors) + 1) AS depth,
    skill,
    version,
    status,
    error_code,
    history.failure_class(error_code) AS failure_class,
    (history.as_jsonb(error) ->> 'message'::text) AS error_message,
    (history.as_jsonb(error) -> 'details'::text) AS error_details,
    history.as_jsonb(arguments) AS arguments,
    repairs,
    history.as_jsonb(result) AS result,
    step,
    undoes,
    attempts,
    cached,
    stale,
    substr(traceparent, 4, 32) AS trace_id,
    created_at,
    started_at,
    finished_at,
    ((EXTRACT(epoch FROM (started_at - created_at)) * (1000)::numeric))::double precision AS queue_ms,
    ((EXTRACT(epoch FROM (finished_at - started_at)) * (1000)::numeric))::double precision AS duration_ms
   FROM skillyard.calls;


--
-- Name: VIEW calls; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.calls IS 'Every call, root or nested, open or ended, rejected ones included.';


--
-- Name: COLUMN calls.id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.id IS 'A UUIDv7, so ids sort by time.';


--
-- Name: COLUMN calls.request_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.request_id IS 'The user turn: history.requests.id.';


--
-- Name: COLUMN calls.session_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.session_id IS 'The conversation, if there is one: history.sessions.id.';


--
-- Name: COLUMN calls.user_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.user_id IS 'The end user, as the caller named them.';


--
-- Name: COLUMN calls.caller; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.caller IS 'The name on the API key.';


--
-- Name: COLUMN calls.parent_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.parent_id IS 'The call that made this one. NULL for a root call.';


--
-- Name: COLUMN calls.depth; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.depth IS '1 for a root call.';


--
-- Name: COLUMN calls.skill; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.skill IS 'The name as it was asked for, which for unknown_skill may be invented.';


--
-- Name: COLUMN calls.version; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.version IS 'NULL if the call was rejected before a version was chosen.';


--
-- Name: COLUMN calls.status; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.status IS 'Open: queued, running, waiting, awaiting_approval. Ended: succeeded, failed, rejected, cancelled, outcome_unknown.';


--
-- Name: COLUMN calls.error_code; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.error_code IS 'Why there is no result. A parent that lets the error of a child through has its code.';


--
-- Name: COLUMN calls.failure_class; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.failure_class IS 'bad_arguments, unknown_skill, timeout, permission, limit, skill_fault or platform.';


--
-- Name: COLUMN calls.error_message; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.error_message IS 'What the caller was told.';


--
-- Name: COLUMN calls.error_details; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.error_details IS 'The details that went with it, such as the fields at fault or the child that failed.';


--
-- Name: COLUMN calls.arguments; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.arguments IS 'With defaults filled in, and writeOnly values masked.';


--
-- Name: COLUMN calls.repairs; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.repairs IS 'What was mended in the arguments as the model wrote them.';


--
-- Name: COLUMN calls.result; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.result IS 'NULL unless the call succeeded.';


--
-- Name: COLUMN calls.step; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.step IS 'The id of the workflow step that made it, if one did.';


--
-- Name: COLUMN calls.undoes; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.undoes IS 'The call that it undoes, or helps to, if any.';


--
-- Name: COLUMN calls.attempts; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.attempts IS 'How many tries were started.';


--
-- Name: COLUMN calls.cached; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.cached IS 'Answered from a fresh cached result, without running.';


--
-- Name: COLUMN calls.stale; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.stale IS 'It failed, and an old cached result was given instead.';


--
-- Name: COLUMN calls.trace_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.trace_id IS 'The OpenTelemetry trace, in hexadecimal.';


--
-- Name: COLUMN calls.created_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.created_at IS 'When it was admitted or rejected.';


--
-- Name: COLUMN calls.started_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.started_at IS 'When its first attempt began. NULL if it never ran.';


--
-- Name: COLUMN calls.finished_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.finished_at IS 'When it ended. NULL while it is open.';


--
-- Name: COLUMN calls.queue_ms; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.queue_ms IS 'From created_at to started_at, any wait for approval included.';


--
-- Name: COLUMN calls.duration_ms; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.calls.duration_ms IS 'From started_at to finished_at, retries and children included.';


--
-- Name: requests; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.requests (
    id uuid NOT NULL,
    caller text NOT NULL,
    session_id uuid,
    user_id text,
    revision bigint NOT NULL,
    max_calls integer NOT NULL,
    max_depth integer NOT NULL,
    deadline_seconds double precision NOT NULL,
    calls_used integer DEFAULT 0 NOT NULL,
    calls_reserved integer DEFAULT 0 NOT NULL,
    rejections integer DEFAULT 0 NOT NULL,
    traceparent text,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    CONSTRAINT budget_holds CHECK (((calls_reserved >= 0) AND ((calls_used + calls_reserved) <= max_calls)))
);


--
-- Name: requests; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.requests AS
 SELECT id,
    session_id,
    user_id,
    caller,
    max_calls,
    max_depth,
    calls_used,
    calls_reserved,
    deadline_seconds,
    revision,
    substr(traceparent, 4, 32) AS trace_id,
    created_at
   FROM skillyard.requests;


--
-- Name: VIEW requests; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.requests IS 'Every user turn, with its limits and how much of its budget it used.';


--
-- Name: COLUMN requests.id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.id IS 'Identifies the request.';


--
-- Name: COLUMN requests.session_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.session_id IS 'The conversation, if there is one: history.sessions.id.';


--
-- Name: COLUMN requests.user_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.user_id IS 'The end user, as the caller named them.';


--
-- Name: COLUMN requests.caller; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.caller IS 'The name on the API key.';


--
-- Name: COLUMN requests.max_calls; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.max_calls IS 'Its budget, for the whole tree.';


--
-- Name: COLUMN requests.max_depth; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.max_depth IS 'How deep its calls may nest.';


--
-- Name: COLUMN requests.calls_used; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.calls_used IS 'How much of the budget is spent. Calls rejected at admission cost nothing.';


--
-- Name: COLUMN requests.calls_reserved; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.calls_reserved IS 'How much of it is set aside for undoing steps.';


--
-- Name: COLUMN requests.deadline_seconds; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.deadline_seconds IS 'The time that each root call has.';


--
-- Name: COLUMN requests.revision; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.revision IS 'The revision of the registry at which versions are resolved.';


--
-- Name: COLUMN requests.trace_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.trace_id IS 'The OpenTelemetry trace, in hexadecimal.';


--
-- Name: COLUMN requests.created_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.requests.created_at IS 'When it was made.';


--
-- Name: route_calls; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.route_calls (
    call_id uuid NOT NULL,
    route_id uuid NOT NULL
);


--
-- Name: routes; Type: TABLE; Schema: skillyard; Owner: -
--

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
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    correct boolean,
    expected text[],
    comment text,
    feedback_at timestamp with time zone
);


--
-- Name: routes; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.routes AS
 SELECT r.id,
    r.caller,
    r.session_id,
    r.request_id,
    r.user_id,
    r.query,
    r.mode,
    r.offered,
    r.candidates,
    COALESCE(followed.called, '{}'::text[]) AS called,
    COALESCE(followed.call_ids, '{}'::uuid[]) AS call_ids,
    r.correct,
    r.expected,
    r.comment,
    r.feedback_at,
    r.created_at
   FROM skillyard.routes r,
    LATERAL ( SELECT array_agg(linked.skill ORDER BY linked.created_at, linked.id) AS called,
            array_agg(linked.id ORDER BY linked.created_at, linked.id) AS call_ids
           FROM ( SELECT c.id,
                    c.skill,
                    c.created_at
                   FROM (skillyard.route_calls link
                     JOIN skillyard.calls c ON ((c.id = link.call_id)))
                  WHERE (link.route_id = r.id)
                UNION ALL
                 SELECT c.id,
                    c.skill,
                    c.created_at
                   FROM (( SELECT requests.id
                           FROM skillyard.requests
                          WHERE (requests.session_id = r.session_id)
                        UNION ALL
                         SELECT r.request_id
                          WHERE (r.session_id IS NULL)) turn
                     JOIN skillyard.calls c ON ((c.request_id = turn.id)))
                  WHERE ((c.parent_id IS NULL) AND (c.caller = r.caller) AND ((c.created_at >= r.created_at) AND (c.created_at <= (r.created_at + '01:00:00'::interval))) AND
                        CASE
                            WHEN ( SELECT true
                               FROM skillyard.routes later
                              WHERE ((COALESCE(later.session_id, later.request_id) = COALESCE(r.session_id, r.request_id)) AND (later.caller = r.caller) AND (later.created_at > r.created_at) AND (later.created_at <= c.created_at) AND ((c.skill = ANY (later.offered)) OR (c.skill <> ALL (r.offered))))
                             LIMIT 1) THEN false
                            WHEN ( SELECT true
                               FROM skillyard.route_calls
                              WHERE (route_calls.call_id = c.id)) THEN false
                            WHEN (c.skill = ANY (r.offered)) THEN true
                            ELSE (NOT (EXISTS ( SELECT
                               FROM skillyard.routes earlier
                              WHERE ((COALESCE(earlier.session_id, earlier.request_id) = COALESCE(r.session_id, r.request_id)) AND (earlier.caller = r.caller) AND (c.skill = ANY (earlier.offered)) AND ((earlier.created_at >= (c.created_at - '01:00:00'::interval)) AND (earlier.created_at <= r.created_at))))))
                        END)) linked) followed;


--
-- Name: VIEW routes; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.routes IS 'Every search: what it offered, what was then called, and any feedback.';


--
-- Name: COLUMN routes.id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.id IS 'Identifies the search.';


--
-- Name: COLUMN routes.caller; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.caller IS 'The name on the API key.';


--
-- Name: COLUMN routes.session_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.session_id IS 'The conversation, if there is one: history.sessions.id.';


--
-- Name: COLUMN routes.request_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.request_id IS 'The user turn: history.requests.id.';


--
-- Name: COLUMN routes.user_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.user_id IS 'The end user, as the caller named them.';


--
-- Name: COLUMN routes.query; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.query IS 'What was searched for.';


--
-- Name: COLUMN routes.mode; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.mode IS 'How skills were ranked.';


--
-- Name: COLUMN routes.offered; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.offered IS 'The skills that were offered, best first.';


--
-- Name: COLUMN routes.candidates; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.candidates IS 'The best matches, with their scores.';


--
-- Name: COLUMN routes.called; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.called IS 'The skills that were then called, in order.';


--
-- Name: COLUMN routes.call_ids; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.call_ids IS 'Those calls.';


--
-- Name: COLUMN routes.correct; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.correct IS 'Feedback: whether the right skills were offered.';


--
-- Name: COLUMN routes.expected; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.expected IS 'Feedback: the skills that should have been.';


--
-- Name: COLUMN routes.comment; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.comment IS 'Feedback, in words.';


--
-- Name: COLUMN routes.feedback_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.feedback_at IS 'When feedback was given.';


--
-- Name: COLUMN routes.created_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.routes.created_at IS 'When it was made.';


--
-- Name: sessions; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.sessions (
    id uuid NOT NULL,
    caller text NOT NULL,
    user_id text,
    revision bigint NOT NULL,
    pins text NOT NULL,
    actions text[],
    created_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: sessions; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.sessions AS
 SELECT id,
    user_id,
    caller,
    revision,
    history.as_jsonb(pins) AS pins,
    actions,
    created_at
   FROM skillyard.sessions;


--
-- Name: VIEW sessions; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.sessions IS 'Every conversation, and what it pins.';


--
-- Name: COLUMN sessions.id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.sessions.id IS 'Identifies the session.';


--
-- Name: COLUMN sessions.user_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.sessions.user_id IS 'The end user, as the caller named them.';


--
-- Name: COLUMN sessions.caller; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.sessions.caller IS 'The name on the API key.';


--
-- Name: COLUMN sessions.revision; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.sessions.revision IS 'The revision of the registry at which versions are resolved.';


--
-- Name: COLUMN sessions.pins; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.sessions.pins IS 'Versions that it asked for by name.';


--
-- Name: COLUMN sessions.actions; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.sessions.actions IS 'Globs that narrow the actions of its key. NULL if none do.';


--
-- Name: COLUMN sessions.created_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.sessions.created_at IS 'When it was made.';


--
-- Name: endings; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.endings (
    call_id uuid NOT NULL,
    weight smallint NOT NULL,
    is_first boolean NOT NULL,
    skill text NOT NULL,
    version text,
    lane text,
    status text NOT NULL,
    error_code text,
    created_at timestamp with time zone NOT NULL,
    started_at timestamp with time zone,
    finished_at timestamp with time zone NOT NULL
);


--
-- Name: skills; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.skills (
    name text NOT NULL,
    disabled boolean DEFAULT false NOT NULL,
    watched_digest text
);


--
-- Name: fresh_tallies; Type: VIEW; Schema: skillyard; Owner: -
--

CREATE VIEW skillyard.fresh_tallies AS
 SELECT grains.grain,
    date_trunc(grains.grain, e.finished_at, 'UTC'::text) AS at,
    COALESCE(scopes.whole, s.name, ''::text) AS skill,
        CASE
            WHEN ((scopes.whole IS NULL) AND (s.name IS NOT NULL)) THEN COALESCE(e.version, ''::text)
            ELSE ''::text
        END AS version,
    e.status,
    COALESCE(e.error_code, ''::text) AS error_code,
    (((skillyard.bucket(duration.ms))::integer | ((grains.grain = 'day'::text))::integer))::smallint AS bucket,
    (e.weight)::bigint AS calls,
    ((e.weight)::double precision * COALESCE(duration.ms, (0)::double precision)) AS total_ms,
    e.ctid AS ending
   FROM (skillyard.endings e
     LEFT JOIN skillyard.skills s ON ((s.name = e.skill))),
    LATERAL ( SELECT (date_part('epoch'::text, (e.finished_at - e.started_at)) * (1000)::double precision) AS ms) duration,
    ( VALUES ('minute'::text), ('hour'::text), ('day'::text)) grains(grain),
    ( VALUES (NULL::text), ('*'::text)) scopes(whole);


--
-- Name: tallies; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.tallies (
    grain text NOT NULL,
    at timestamp with time zone NOT NULL,
    skill text NOT NULL,
    version text NOT NULL,
    status text NOT NULL,
    error_code text NOT NULL,
    bucket smallint NOT NULL,
    calls bigint NOT NULL,
    total_ms double precision NOT NULL
)
WITH (fillfactor='85');


--
-- Name: current_tallies; Type: VIEW; Schema: skillyard; Owner: -
--

CREATE VIEW skillyard.current_tallies AS
 SELECT tallies.grain,
    tallies.at,
    tallies.skill,
    tallies.version,
    tallies.status,
    tallies.error_code,
    tallies.bucket,
    tallies.calls,
    tallies.total_ms
   FROM skillyard.tallies
UNION ALL
 SELECT fresh_tallies.grain,
    fresh_tallies.at,
    fresh_tallies.skill,
    fresh_tallies.version,
    fresh_tallies.status,
    fresh_tallies.error_code,
    fresh_tallies.bucket,
    fresh_tallies.calls,
    fresh_tallies.total_ms
   FROM skillyard.fresh_tallies;


--
-- Name: skill_stats; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.skill_stats AS
 SELECT skill,
    version,
    hour,
    (sum(calls))::bigint AS calls,
    (sum(succeeded))::bigint AS succeeded,
    (sum(faults))::bigint AS faults,
    (sum(succeeded) / sum(calls)) AS success_rate,
    (sum(succeeded) / NULLIF(sum((succeeded + faults)), (0)::double precision)) AS sla_success_rate,
    min(mean_ms) FILTER (WHERE (up_to >= ((0.5)::double precision * timed))) AS p50_ms,
    min(mean_ms) FILTER (WHERE (up_to >= ((0.95)::double precision * timed))) AS p95_ms
   FROM ( SELECT current_tallies.skill,
            current_tallies.version,
            current_tallies.at AS hour,
            sum((current_tallies.calls)::double precision) AS calls,
            COALESCE(sum((current_tallies.calls)::double precision) FILTER (WHERE (current_tallies.status = 'succeeded'::text)), (0)::double precision) AS succeeded,
            COALESCE(sum((current_tallies.calls)::double precision) FILTER (WHERE skillyard.counts_against_sla(current_tallies.error_code)), (0)::double precision) AS faults,
                CASE
                    WHEN (current_tallies.bucket >= 0) THEN (sum(current_tallies.total_ms) / sum((current_tallies.calls)::double precision))
                    ELSE NULL::double precision
                END AS mean_ms,
            sum(sum((current_tallies.calls)::double precision)) FILTER (WHERE (current_tallies.bucket >= 0)) OVER (each_hour ORDER BY current_tallies.bucket) AS up_to,
            sum(sum((current_tallies.calls)::double precision)) FILTER (WHERE (current_tallies.bucket >= 0)) OVER each_hour AS timed
           FROM skillyard.current_tallies
          WHERE ((current_tallies.grain = 'hour'::text) AND (current_tallies.version <> ''::text))
          GROUP BY current_tallies.skill, current_tallies.version, current_tallies.at, current_tallies.bucket
         HAVING (sum((current_tallies.calls)::double precision) > (0)::double precision)
          WINDOW each_hour AS (PARTITION BY current_tallies.skill, current_tallies.version, current_tallies.at)) buckets
  GROUP BY skill, version, hour;


--
-- Name: VIEW skill_stats; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.skill_stats IS 'Ended calls of each version, by the hour. Always current, and kept when calls are pruned.';


--
-- Name: COLUMN skill_stats.skill; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.skill IS 'The name of the skill.';


--
-- Name: COLUMN skill_stats.version; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.version IS 'The version of the skill.';


--
-- Name: COLUMN skill_stats.hour; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.hour IS 'The start of the UTC hour in which the calls ended.';


--
-- Name: COLUMN skill_stats.calls; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.calls IS 'Ended calls, whatever their outcome.';


--
-- Name: COLUMN skill_stats.succeeded; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.succeeded IS 'Those that gave a result, cached and stale ones included.';


--
-- Name: COLUMN skill_stats.faults; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.faults IS 'Those whose failure_class is timeout, skill_fault or platform.';


--
-- Name: COLUMN skill_stats.success_rate; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.success_rate IS 'succeeded / calls, from 0 to 1.';


--
-- Name: COLUMN skill_stats.sla_success_rate; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.sla_success_rate IS 'succeeded / (succeeded + faults): what an SLA is judged by.';


--
-- Name: COLUMN skill_stats.p50_ms; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.p50_ms IS 'The median duration_ms of the calls that ran, to within 5 percent.';


--
-- Name: COLUMN skill_stats.p95_ms; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_stats.p95_ms IS 'Their 95th percentile, as percentile_disc has it, to within 5 percent.';


--
-- Name: skill_versions; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.skill_versions (
    id bigint NOT NULL,
    skill text NOT NULL,
    version text NOT NULL,
    revision bigint NOT NULL,
    digest text NOT NULL,
    bundle_digest text NOT NULL,
    manifest text NOT NULL,
    lock text,
    owner text,
    uses jsonb NOT NULL,
    effects text NOT NULL,
    internal boolean NOT NULL,
    needs_approval boolean NOT NULL,
    cached boolean NOT NULL,
    published_at timestamp with time zone DEFAULT now() NOT NULL,
    published_by text NOT NULL,
    queue text GENERATED ALWAYS AS ((history.as_jsonb(manifest) #>> '{execute,queue}'::text[])) STORED,
    sla jsonb GENERATED ALWAYS AS ((history.as_jsonb(manifest) -> 'sla'::text)) STORED
);


--
-- Name: skill_versions; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.skill_versions AS
 SELECT skill,
    version,
    digest,
    owner,
    published_at,
    published_by,
    revision,
    effects,
    uses
   FROM skillyard.skill_versions;


--
-- Name: VIEW skill_versions; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.skill_versions IS 'Every version that was ever published.';


--
-- Name: COLUMN skill_versions.skill; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_versions.skill IS 'The name of the skill.';


--
-- Name: COLUMN skill_versions.version; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_versions.version IS 'The version of the skill.';


--
-- Name: COLUMN skill_versions.digest; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_versions.digest IS 'Of its manifest and files.';


--
-- Name: COLUMN skill_versions.owner; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_versions.owner IS 'The owner named in the manifest.';


--
-- Name: COLUMN skill_versions.published_at; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_versions.published_at IS 'When it was published.';


--
-- Name: COLUMN skill_versions.published_by; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_versions.published_by IS 'The name on the key that published it.';


--
-- Name: COLUMN skill_versions.revision; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_versions.revision IS 'The revision of the registry that added it.';


--
-- Name: COLUMN skill_versions.effects; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_versions.effects IS 'none, idempotent or once.';


--
-- Name: COLUMN skill_versions.uses; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.skill_versions.uses IS 'The skills that it may call, each with its range of versions or null.';


--
-- Name: undos; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.undos (
    call_id uuid NOT NULL,
    parent_id uuid NOT NULL,
    skill text NOT NULL,
    plan text,
    reserved integer NOT NULL,
    undone boolean DEFAULT false NOT NULL,
    undone_by text
);


--
-- Name: undos; Type: VIEW; Schema: history; Owner: -
--

CREATE VIEW history.undos AS
 SELECT u.call_id,
    u.parent_id,
    s.request_id,
    s.skill,
    u.skill AS undo_skill,
    c.id AS undo_call_id,
    c.status AS undo_status,
    u.undone,
    u.undone_by
   FROM ((skillyard.undos u
     JOIN skillyard.calls s ON ((s.id = u.call_id)))
     LEFT JOIN skillyard.calls c ON (((c.parent_id = u.parent_id) AND (c.undoes = u.call_id))));


--
-- Name: VIEW undos; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON VIEW history.undos IS 'Every step that names an undo, and whether it was undone.';


--
-- Name: COLUMN undos.call_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.undos.call_id IS 'The call: history.calls.id.';


--
-- Name: COLUMN undos.parent_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.undos.parent_id IS 'The call that made the step.';


--
-- Name: COLUMN undos.request_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.undos.request_id IS 'The user turn: history.requests.id.';


--
-- Name: COLUMN undos.skill; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.undos.skill IS 'The name of the skill.';


--
-- Name: COLUMN undos.undo_skill; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.undos.undo_skill IS 'The skill that undoes it.';


--
-- Name: COLUMN undos.undo_call_id; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.undos.undo_call_id IS 'The call of that skill. NULL unless one was made.';


--
-- Name: COLUMN undos.undo_status; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.undos.undo_status IS 'The status of that call.';


--
-- Name: COLUMN undos.undone; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.undos.undone IS 'Whether the step has been undone.';


--
-- Name: COLUMN undos.undone_by; Type: COMMENT; Schema: history; Owner: -
--

COMMENT ON COLUMN history.undos.undone_by IS 'Who undid it by hand, if anyone did.';


--
-- Name: skillyard_migrations; Type: TABLE; Schema: public; Owner: -
--

CREATE TABLE public.skillyard_migrations (
    version_num character varying(32) NOT NULL
);


--
-- Name: api_keys; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.api_keys (
    id uuid NOT NULL,
    caller text NOT NULL,
    prefix text NOT NULL,
    hash bytea NOT NULL,
    roles text[] NOT NULL,
    actions text[],
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    revoked_at timestamp with time zone,
    secrets text[] DEFAULT '{}'::text[] NOT NULL
);


--
-- Name: audit_id_seq; Type: SEQUENCE; Schema: skillyard; Owner: -
--

ALTER TABLE skillyard.audit ALTER COLUMN id ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME skillyard.audit_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: batches; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.batches (
    id uuid NOT NULL,
    caller text NOT NULL,
    idempotency_key text NOT NULL,
    fingerprint bytea NOT NULL,
    request_id uuid NOT NULL,
    refusals text
);


--
-- Name: breakers; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.breakers (
    version_id bigint NOT NULL,
    failures integer NOT NULL,
    open_until timestamp with time zone,
    probe_id uuid
);


--
-- Name: builtin_uses; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.builtin_uses (
    request_id uuid NOT NULL,
    tool text NOT NULL,
    digest bytea NOT NULL,
    times integer NOT NULL
);


--
-- Name: bundles; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.bundles (
    digest text NOT NULL,
    content bytea NOT NULL
);


--
-- Name: cached_results; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.cached_results (
    key bytea NOT NULL,
    result text NOT NULL,
    stored_at timestamp with time zone DEFAULT now() NOT NULL,
    expires_at timestamp with time zone NOT NULL
);


--
-- Name: console_links; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.console_links (
    hash bytea NOT NULL,
    key_id uuid NOT NULL,
    expires_at timestamp with time zone NOT NULL
);


--
-- Name: console_sign_ins; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.console_sign_ins (
    hash bytea NOT NULL,
    key_id uuid NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    notice text
);


--
-- Name: counters; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.counters (
    name text NOT NULL,
    subject text NOT NULL,
    label text NOT NULL,
    count bigint NOT NULL,
    total_ms double precision NOT NULL
)
WITH (fillfactor='50');


--
-- Name: dependencies; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.dependencies (
    skill text NOT NULL,
    dependency text NOT NULL
);


--
-- Name: drafts; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.drafts (
    id uuid NOT NULL,
    name text,
    author text NOT NULL,
    source text NOT NULL,
    revision integer DEFAULT 1 NOT NULL,
    status text DEFAULT 'editing'::text NOT NULL,
    updated_at timestamp with time zone DEFAULT now() NOT NULL,
    submitted_source text,
    submitted_key_id uuid,
    submitted_at timestamp with time zone,
    decided_by text,
    comment text,
    CONSTRAINT only_what_was_submitted_is_decided CHECK (((status = 'editing'::text) OR ((status = ANY (ARRAY['submitted'::text, 'sent_back'::text, 'published'::text])) AND (submitted_source IS NOT NULL))))
);


--
-- Name: embeddings; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.embeddings (
    model text NOT NULL,
    version_id bigint NOT NULL,
    vector bytea,
    claimed_at timestamp with time zone NOT NULL
);


--
-- Name: installation; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.installation (
    digest_key bytea NOT NULL
);


--
-- Name: memories; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.memories (
    caller text NOT NULL,
    skill text NOT NULL,
    owner text NOT NULL,
    key text NOT NULL,
    value text NOT NULL,
    search_text text NOT NULL,
    updated_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: outbox_id_seq; Type: SEQUENCE; Schema: skillyard; Owner: -
--

ALTER TABLE skillyard.outbox ALTER COLUMN id ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME skillyard.outbox_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: rate_turns; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.rate_turns (
    call_id uuid NOT NULL,
    claim integer NOT NULL,
    skill text NOT NULL,
    at timestamp with time zone NOT NULL,
    taken boolean NOT NULL
);


--
-- Name: releases; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.releases (
    skill text NOT NULL,
    revision bigint NOT NULL,
    live bigint,
    candidate bigint,
    percent smallint NOT NULL,
    rolled_back bigint[] NOT NULL,
    CONSTRAINT candidate_runs_beside_live CHECK (
CASE
    WHEN (candidate IS NULL) THEN (percent = 0)
    ELSE ((live IS NOT NULL) AND (live <> candidate))
END),
    CONSTRAINT percent_is_a_share CHECK (((percent >= 0) AND (percent <= 99)))
);


--
-- Name: revisions; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.revisions (
    id bigint NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: skill_versions_id_seq; Type: SEQUENCE; Schema: skillyard; Owner: -
--

ALTER TABLE skillyard.skill_versions ALTER COLUMN id ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME skillyard.skill_versions_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: steps; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.steps (
    call_id uuid NOT NULL,
    name text NOT NULL,
    occurrence integer NOT NULL,
    value text NOT NULL
);


--
-- Name: test_versions; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.test_versions (
    id bigint NOT NULL,
    request_id uuid NOT NULL,
    skill text NOT NULL,
    version text NOT NULL,
    manifest text NOT NULL,
    bundle_digest text NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: tickets; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.tickets (
    id text NOT NULL,
    caller text NOT NULL,
    digest bytea NOT NULL,
    holder bytea,
    taken_at timestamp with time zone DEFAULT now() NOT NULL
);


--
-- Name: workers; Type: TABLE; Schema: skillyard; Owner: -
--

CREATE TABLE skillyard.workers (
    name text NOT NULL,
    queues text[] NOT NULL,
    slots integer NOT NULL,
    busy integer NOT NULL,
    unenforced text[] NOT NULL,
    alive_until timestamp with time zone NOT NULL
);


--
-- Data for Name: skillyard_migrations; Type: TABLE DATA; Schema: public; Owner: -
--

INSERT INTO public.skillyard_migrations VALUES ('0007');


--
-- Data for Name: alerts; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: api_keys; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.api_keys VALUES ('8b4b3670-1de2-4534-b5e6-a749326acf17', 'admin', 'sky_dd67f386eac2', '\x3e343c4388e6d999cf14f478e1b39dc852e7583cf713bb874382522b5b8d0b60', '{admin}', NULL, '2027-01-01 03:58:11.84026+00', NULL, '{}');


--
-- Data for Name: approvals; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.approvals VALUES ('01a2cf66-0783-729c-b25c-eaddd7d01285', '2027-01-02 03:58:20.446314+00', NULL, NULL, NULL, NULL, NULL);
INSERT INTO skillyard.approvals VALUES ('01a2cf66-0b6a-7a52-bb68-90e2d8205bee', '2027-01-02 03:58:21.047576+00', NULL, NULL, NULL, NULL, NULL);
INSERT INTO skillyard.approvals VALUES ('01a2cf66-10d2-7c2a-b401-917f31d5b238', '2027-01-02 03:58:22.427368+00', NULL, NULL, NULL, NULL, NULL);


--
-- Data for Name: attempts; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.attempts VALUES ('01a2cf65-ffa3-7b8a-a7be-da11c6283dc2', 1, 'worker-19671-c87b', '2027-01-01 03:58:18.07543+00', '2027-01-01 03:58:18.333392+00', NULL, NULL, '');
INSERT INTO skillyard.attempts VALUES ('01a2cf66-0564-745d-8221-478252d3f5ab', 1, 'worker-19671-c87b', '2027-01-01 03:58:19.512205+00', '2027-01-01 03:58:19.625698+00', 'exception', 'Traceback (most recent call last):
  File "run.py", line 1, in run
    def run(ctx, to): raise TimeoutError
                      ^^^^^^^^^^^^^^^^^^
TimeoutError
', '');
INSERT INTO skillyard.attempts VALUES ('01a2cf66-06a0-725c-98e3-8b962a43f915', 1, 'worker-19671-c87b', '2027-01-01 03:58:19.840651+00', '2027-01-01 03:58:20.022884+00', NULL, NULL, '');
INSERT INTO skillyard.attempts VALUES ('01a2cf66-05f6-7f3c-a7c4-718429dc8ee9', 1, 'worker-19671-c87b', '2027-01-01 03:58:19.653431+00', NULL, NULL, NULL, '');
INSERT INTO skillyard.attempts VALUES ('01a2cf66-0ae6-7bcc-94a3-d4fe6d8b7203', 1, 'worker-19671-c87b', '2027-01-01 03:58:20.973026+00', '2027-01-01 03:58:21.003739+00', NULL, NULL, '');
INSERT INTO skillyard.attempts VALUES ('01a2cf66-09f6-74e0-bf23-83a0e6fbf9e8', 1, 'worker-19671-c87b', '2027-01-01 03:58:20.726477+00', NULL, NULL, NULL, '');
INSERT INTO skillyard.attempts VALUES ('01a2cf66-1094-7a0a-9af1-1a800abd4717', 1, 'worker-19671-c87b', '2027-01-01 03:58:22.371848+00', '2027-01-01 03:58:22.384217+00', NULL, NULL, '');
INSERT INTO skillyard.attempts VALUES ('01a2cf66-0c4c-7607-96f9-32c8cd59fb49', 1, 'worker-19671-c87b', '2027-01-01 03:58:21.329284+00', NULL, NULL, NULL, '');
INSERT INTO skillyard.attempts VALUES ('01a2cf66-1170-7855-9eb2-9e6ae79649a6', 1, 'worker-19671-c87b', '2027-01-01 03:58:22.607861+00', '2027-01-01 03:58:22.926786+00', 'exception', 'Traceback (most recent call last):
  File "run.py", line 1, in run
    def run(ctx): 1 / 0
                  ~~^~~
ZeroDivisionError: division by zero
', '');
INSERT INTO skillyard.attempts VALUES ('01a2cf66-12df-7f5d-9095-bd7a4908003e', 1, 'worker-19671-c87b', '2027-01-01 03:58:22.967312+00', '2027-01-01 03:58:23.286777+00', 'exception', 'Traceback (most recent call last):
  File "run.py", line 4, in run
    raise TimeoutError if ctx.attempt == 1 else Retry()
TimeoutError
', '');


--
-- Data for Name: audit; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.audit VALUES (1, '2027-01-01 03:58:11.84026+00', 'tests', 'create_key', 'admin', '{"id": "8b4b3670-1de2-4534-b5e6-a749326acf17", "roles": ["admin"], "prefix": "sky_dd67f386eac2", "actions": null, "secrets": []}', NULL);
INSERT INTO skillyard.audit VALUES (2, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'broken', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "878f94e053ac650fdce3cfef2c7eaa60fc9ef52896d73f50740174668a1e2922", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (3, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'echo', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "f3e4c6da0a827bbda7a9289b672ca7da63ec18bd84e21c90f25da31ab54e7191", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (4, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'mail', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "66017414138d3a0a7a01e757ed03300b500a87c120303dc094b04ee448af4e2d", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (5, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'notes', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "db3b01574fcdbac50f745f8f51bb4e1ec847bb2a159f427d9fe83758a6e4233c", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (6, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'pay', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "27b5e77a4b30698b95eb9a8a8b94118cc0428e2802c99316903ded1ce58bfa6e", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (7, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'refund', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "638465e8d59612dbf377b777d7a855dbc15b6a367ed7dc0933f1283828623963", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (8, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'release', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "8390258a22456a31c067fc7579156c5a4db436837b37998969e7877f74641c63", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (9, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'reserve', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "e8850988b49315780d3d08a6f81504765625797e7e30e7ab967755001aa50652", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (10, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'slow', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "93c3bd32b6e23c88cdc04fb1ad43943390e9875cf8319a43bac1e5c566ea8e0c", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (11, '2027-01-01 03:58:16.501929+00', 'admin', 'publish', 'trip', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "fac1ce87049f4e777ff5520bc3894fdb8e6f87dc5d0ac5effebc4e20d1d8b4ee", "version": "1.0.0"}', 1);
INSERT INTO skillyard.audit VALUES (12, '2027-01-01 03:58:17.724961+00', 'admin', 'publish', 'flow', '{"after": {"live": "1.0.0", "percent": null, "candidate": null}, "digest": "4f01ada7a2ffd7611d89bba533dea21175756fa3211513331b6f999f3a0b6f61", "version": "1.0.0"}', 2);
INSERT INTO skillyard.audit VALUES (13, '2027-01-01 03:58:19.149615+00', 'admin', 'publish', 'notes', '{"after": {"live": "1.1.0", "percent": null, "candidate": null}, "digest": "3edbb6ad0842b295e88c36166c147fdc2f2f3c5699fca0f761b4ba4f4ee8fa71", "version": "1.1.0"}', 3);


--
-- Data for Name: batches; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: breakers; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.breakers VALUES (3, 1, NULL, NULL);
INSERT INTO skillyard.breakers VALUES (1, 1, '2027-01-01 03:59:22.914086+00', NULL);


--
-- Data for Name: builtin_uses; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: bundles; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.bundles VALUES ('b92df117362e1446c1dadb5bd43953fbb30b44fc36c69aa54102eb1f07b6a550', '\x504b0304140000000000000021001ab85b9e13000000130000000600000072756e2e70796465662072756e28637478293a2031202f2030504b01021403140000000000000021001ab85b9e1300000013000000060000000000000000000000a4810000000072756e2e7079504b0506000000000100010034000000370000000000');
INSERT INTO skillyard.bundles VALUES ('32616ae751f298376a71403fadb176d7fe18b3fdbb21d9b9df8486ade4bffd07', '\x504b03041400000000000000210059bc33042b0000002b0000000600000072756e2e70796465662072756e286374782c202a2a617267756d656e7473293a2072657475726e20617267756d656e7473504b010214031400000000000000210059bc33042b0000002b000000060000000000000000000000a4810000000072756e2e7079504b05060000000001000100340000004f0000000000');
INSERT INTO skillyard.bundles VALUES ('5ec6f02fc11732b5f97a2862be65d2e54b9cf970441c3036886a59610e2ceff1', '\x504b0304140000000000000021001331ade324000000240000000600000072756e2e70796465662072756e286374782c20746f293a2072616973652054696d656f75744572726f72504b01021403140000000000000021001331ade32400000024000000060000000000000000000000a4810000000072756e2e7079504b0506000000000100010034000000480000000000');
INSERT INTO skillyard.bundles VALUES ('7eea09fd782a06efe81be5ad73f60b44d66745862b88c3660cc174c4fb0adb1a', '\x504b030414000000000000002100a12dedf378000000780000000600000072756e2e70796465662072756e286374782c20746578743d4e6f6e65293a0a20202020696620746578743a0a20202020202020206374782e6d656d6f72792e73657428226e6f7465222c2074657874290a2020202072657475726e205b22312e302e30222c206374782e6d656d6f72792e67657428226e6f746522295d0a504b0102140314000000000000002100a12dedf37800000078000000060000000000000000000000a4810000000072756e2e7079504b05060000000001000100340000009c0000000000');
INSERT INTO skillyard.bundles VALUES ('9e0d2fbdbfc591a4513d2616c1e4fd05ac2b8b197290584cd4bc20e5a40b32c4', '\x504b030414000000000000002100261543af40000000400000000600000072756e2e70796465662072756e286374782c20636172642c20616d6f756e74293a2072657475726e205b73756d286d617028696e742c206361726429292c20616d6f756e745d504b0102140314000000000000002100261543af4000000040000000060000000000000000000000a4810000000072756e2e7079504b0506000000000100010034000000640000000000');
INSERT INTO skillyard.bundles VALUES ('982709e50aa2e8e9b72f5d7c130d73191faf61f0596ce67f86900ffc1e1fe630', '\x504b030414000000000000002100d6ea460263000000630000000600000072756e2e707966726f6d20736b696c6c7961726420696d706f72742052657472790a0a6465662072756e28637478293a0a2020202072616973652054696d656f75744572726f72206966206374782e617474656d7074203d3d203120656c736520526574727928290a504b0102140314000000000000002100d6ea46026300000063000000060000000000000000000000a4810000000072756e2e7079504b0506000000000100010034000000870000000000');
INSERT INTO skillyard.bundles VALUES ('26a43fa6c041593f4226b1ea85dbf587afff24bdf3adaedfdac5df703f8ef380', '\x504b0304140000000000000021000be64c7a2d0000002d0000000600000072756e2e70796465662072756e286374782c2073656174293a2072657475726e20662772656c6561736564207b736561747d27504b01021403140000000000000021000be64c7a2d0000002d000000060000000000000000000000a4810000000072756e2e7079504b0506000000000100010034000000510000000000');
INSERT INTO skillyard.bundles VALUES ('9f6d1cb169b034f4d42cd171c1c061e7b256c88d7a932da2357ba8aed3000e40', '\x504b03041400000000000000210018eec4e82b0000002b0000000600000072756e2e70796465662072756e286374782c206f72646572293a2072657475726e207b2773656174273a2027313241277d504b010214031400000000000000210018eec4e82b0000002b000000060000000000000000000000a4810000000072756e2e7079504b05060000000001000100340000004f0000000000');
INSERT INTO skillyard.bundles VALUES ('757f9d9b1a8439a9d2353107f5ae5163acd6ebd56a007018db5c15f9b972e286', '\x504b030414000000000000002100bfe2b37051000000510000000600000072756e2e7079696d706f72742074696d650a6465662072756e28637478293a2074696d652e736c656570283230202a20286374782e617474656d7074203d3d203129293b2072657475726e206374782e617474656d7074504b0102140314000000000000002100bfe2b3705100000051000000060000000000000000000000a4810000000072756e2e7079504b0506000000000100010034000000750000000000');
INSERT INTO skillyard.bundles VALUES ('70b8fcb3f270ae4b61c54a04198ce10e5ba65d662217bdf0c69f028a3c8b6f8c', '\x504b03041400000000000000210076bdaad528010000280100000600000072756e2e7079696d706f727420757569640a66726f6d20736b696c6c7961726420696d706f727420556e646f0a0a6465662072756e286374782c20636172642c20616d6f756e74293a0a202020206f72646572203d206374782e7374657028226f72646572222c206c616d6264613a20757569642e757569643428292e686578290a2020202073656174203d206374782e63616c6c282272657365727665222c20556e646f282272656c65617365222c20736561743d556e646f2e726573756c745b2273656174225d292c206f726465723d6f72646572290a2020202072657475726e207b2273656174223a20736561745b2273656174225d2c202270616964223a206374782e63616c6c2822706179222c20636172643d636172642c20616d6f756e743d616d6f756e74297d0a504b010214031400000000000000210076bdaad52801000028010000060000000000000000000000a4810000000072756e2e7079504b05060000000001000100340000004c0100000000');
INSERT INTO skillyard.bundles VALUES ('8739c76e681f900923b900c9df0ef75cf421d39cabb54650c4b9ad19b6a76d85', '\x504b0506000000000000000000000000000000000000');
INSERT INTO skillyard.bundles VALUES ('f817c362d37a03b2f9c5de2e342e13790f3bdf29fab3aaa81d9d381d5b9c131a', '\x504b030414000000000000002100a9ce8dcf78000000780000000600000072756e2e70796465662072756e286374782c20746578743d4e6f6e65293a0a20202020696620746578743a0a20202020202020206374782e6d656d6f72792e73657428226e6f7465222c2074657874290a2020202072657475726e205b22312e312e30222c206374782e6d656d6f72792e67657428226e6f746522295d0a504b0102140314000000000000002100a9ce8dcf7800000078000000060000000000000000000000a4810000000072756e2e7079504b05060000000001000100340000009c0000000000');


--
-- Data for Name: cached_results; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: calls; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.calls VALUES ('01a2cf66-06a0-725c-98e3-8b962a43f915', '01a2cf66-05f6-7cab-9515-3ea7012ea34a', NULL, '01a2cf66-05f6-7f3c-a7c4-718429dc8ee9', '{01a2cf66-05f6-7f3c-a7c4-718429dc8ee9}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', 'ann', 'reserve', 8, '1.0.0', 'once', false, 30, '00-69bdd4a8247cd0811bd97051c4f4d823-a7c4718429dc8ee9-01', NULL, NULL, '{"order":"e3bc868a5e5642a5b76a87c9b8017538"}', NULL, NULL, '\x5602e04b71c525fd97e511e3c1184175afdce383', '\x0f0087d52d190ab960fceaf204504b3b0f97f9fe', 1, NULL, NULL, 'succeeded', 'default', false, NULL, NULL, NULL, NULL, NULL, '2027-01-01 04:58:19.646682+00', NULL, NULL, NULL, 1, 1, 'worker-19671-c87b', false, false, false, '2027-01-01 03:58:19.840651+00', NULL, NULL, '{"seat":"12A"}', NULL, NULL, false, false, '2027-01-01 03:58:19.822942+00', '2027-01-01 03:58:19.840653+00', '2027-01-01 03:58:20.02273+00');
INSERT INTO skillyard.calls VALUES ('01a2cf65-ffa3-7b8a-a7be-da11c6283dc2', '01a2cf65-ffa3-78ef-851f-1f74439dab7d', '01a2cf65-ff9e-7d0e-b71f-2c61295425f1', NULL, '{}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', 'ann', 'notes', 4, '1.0.0', 'idempotent', false, 30, '00-a992516e716bc62fac252a599d02d4d7-0000000000000000-01', NULL, NULL, '{"text":"靠窗 seat"}', NULL, NULL, '\x601070dc45fae9eb05fa356a67da7a538aebc4f5', '\x7cd0e5cbe8ae5cf239ace58e7caf22770eb68e3a', 1, NULL, NULL, 'succeeded', 'default', false, NULL, NULL, NULL, NULL, NULL, '2027-01-01 04:58:18.026574+00', NULL, NULL, NULL, 1, 1, 'worker-19671-c87b', false, false, false, '2027-01-01 03:58:18.07543+00', NULL, NULL, '["1.0.0","靠窗 seat"]', NULL, NULL, false, false, '2027-01-01 03:58:18.026574+00', '2027-01-01 03:58:18.075432+00', '2027-01-01 03:58:18.333152+00');
INSERT INTO skillyard.calls VALUES ('01a2cf66-0783-729c-b25c-eaddd7d01285', '01a2cf66-05f6-7cab-9515-3ea7012ea34a', NULL, '01a2cf66-05f6-7f3c-a7c4-718429dc8ee9', '{01a2cf66-05f6-7f3c-a7c4-718429dc8ee9}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', 'ann', 'pay', 5, '1.0.0', 'once', false, 30, '00-69bdd4a8247cd0811bd97051c4f4d823-a7c4718429dc8ee9-01', NULL, NULL, '{"card":"***","amount":500}', '{"arguments":"{\"card\":\"4242424242424242\",\"amount\":500}","values":["4242424242424242"]}', NULL, '\xd06985febabaf8addfeaa81e71d72815abb7e9b7', '\x14d71875b4d5f984c157e31502ee4efcef21757d', 1, NULL, NULL, 'awaiting_approval', 'default', false, NULL, NULL, '2027-01-02 03:58:20.446314+00', NULL, NULL, '2027-01-01 04:58:19.646682+00', NULL, NULL, NULL, 0, 0, NULL, false, false, false, NULL, NULL, NULL, NULL, NULL, NULL, false, false, '2027-01-01 03:58:20.446314+00', NULL, NULL);
INSERT INTO skillyard.calls VALUES ('01a2cf66-05f6-7f3c-a7c4-718429dc8ee9', '01a2cf66-05f6-7cab-9515-3ea7012ea34a', NULL, NULL, '{}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', 'ann', 'trip', 10, '1.0.0', 'none', false, 30, '00-69bdd4a8247cd0811bd97051c4f4d823-0000000000000000-01', NULL, NULL, '{"card":"***","amount":500}', '{"arguments":"{\"card\":\"4242424242424242\",\"amount\":500}","values":["4242424242424242"]}', NULL, '\xd06985febabaf8addfeaa81e71d72815abb7e9b7', '\x5dc748aa55986654f1b77847c5bcc5bd4ee14fcf', 1, NULL, NULL, 'waiting', 'default', false, NULL, 1, NULL, NULL, NULL, '2027-01-01 04:58:19.646682+00', NULL, 'armed', NULL, 1, 1, 'worker-19671-c87b', true, false, false, '2027-01-01 03:58:19.653431+00', NULL, '2027-01-01 03:58:59.781274+00', NULL, NULL, NULL, false, false, '2027-01-01 03:58:19.646682+00', '2027-01-01 03:58:19.653432+00', NULL);
INSERT INTO skillyard.calls VALUES ('01a2cf66-0564-745d-8221-478252d3f5ab', '01a2cf66-0564-7206-a9f9-dee83822db99', NULL, NULL, '{}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', 'ann', 'mail', 3, '1.0.0', 'once', false, 30, '00-75a8103d5622bd761bcc637cdc047a81-0000000000000000-01', NULL, NULL, '{"to":"ann@example.com"}', NULL, NULL, '\x5ebb0c3672a7dd0f10907f16541e3ea2bd1901da', '\xb05166aaec266b334c4956df17de1df9537e7bce', 1, NULL, NULL, 'outcome_unknown', 'default', false, NULL, NULL, NULL, NULL, NULL, '2027-01-01 04:58:19.502966+00', NULL, NULL, NULL, 1, 1, 'worker-19671-c87b', false, false, false, '2027-01-01 03:58:19.512205+00', NULL, NULL, NULL, 'exception', '{"code":"exception","message":"mail raised TimeoutError. It may or may not have taken effect. Do not try again: tell the user that a person must check it.","retryable":false,"details":{}}', false, false, '2027-01-01 03:58:19.502966+00', '2027-01-01 03:58:19.512207+00', '2027-01-01 03:58:19.625429+00');
INSERT INTO skillyard.calls VALUES ('01a2cf66-0ae6-7bcc-94a3-d4fe6d8b7203', '01a2cf66-09f6-719d-a38e-842d66bafb0d', NULL, '01a2cf66-09f6-74e0-bf23-83a0e6fbf9e8', '{01a2cf66-09f6-74e0-bf23-83a0e6fbf9e8}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', 'bob', 'reserve', 8, '1.0.0', 'once', false, 30, '00-4a4fe90aa63caa8edeefb7ff821ac355-bf2383a0e6fbf9e8-01', NULL, NULL, '{"order":"4dc36b3a4c434f138b61bc4a39859b09"}', NULL, NULL, '\x0bee70587f87691bbd6fb99375fb271a8edae9f7', '\x80f6e813fc2385b1bbdd31bdd5d7dbaa9c86b4a8', 1, NULL, NULL, 'succeeded', 'default', false, NULL, NULL, NULL, NULL, NULL, '2027-01-01 04:58:20.676749+00', NULL, NULL, NULL, 1, 1, 'worker-19671-c87b', false, false, false, '2027-01-01 03:58:20.973026+00', NULL, NULL, '{"seat":"12A"}', NULL, NULL, false, false, '2027-01-01 03:58:20.922419+00', '2027-01-01 03:58:20.973028+00', '2027-01-01 03:58:21.003597+00');
INSERT INTO skillyard.calls VALUES ('01a2cf66-0b6a-7a52-bb68-90e2d8205bee', '01a2cf66-09f6-719d-a38e-842d66bafb0d', NULL, '01a2cf66-09f6-74e0-bf23-83a0e6fbf9e8', '{01a2cf66-09f6-74e0-bf23-83a0e6fbf9e8}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', 'bob', 'pay', 5, '1.0.0', 'once', false, 30, '00-4a4fe90aa63caa8edeefb7ff821ac355-bf2383a0e6fbf9e8-01', NULL, NULL, '{"card":"***","amount":500}', '{"arguments":"{\"card\":\"4242424242424242\",\"amount\":500}","values":["4242424242424242"]}', NULL, '\xd06985febabaf8addfeaa81e71d72815abb7e9b7', '\x14d71875b4d5f984c157e31502ee4efcef21757d', 1, NULL, NULL, 'awaiting_approval', 'default', false, NULL, NULL, '2027-01-02 03:58:21.047576+00', NULL, NULL, '2027-01-01 04:58:20.676749+00', NULL, NULL, NULL, 0, 0, NULL, false, false, false, NULL, NULL, NULL, NULL, NULL, NULL, false, false, '2027-01-01 03:58:21.047576+00', NULL, NULL);
INSERT INTO skillyard.calls VALUES ('01a2cf66-09f6-74e0-bf23-83a0e6fbf9e8', '01a2cf66-09f6-719d-a38e-842d66bafb0d', NULL, NULL, '{}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', 'bob', 'trip', 10, '1.0.0', 'none', false, 30, '00-4a4fe90aa63caa8edeefb7ff821ac355-0000000000000000-01', NULL, NULL, '{"card":"***","amount":500}', '{"arguments":"{\"card\":\"4242424242424242\",\"amount\":500}","values":["4242424242424242"]}', NULL, '\xd06985febabaf8addfeaa81e71d72815abb7e9b7', '\xb934b85a7b3b7728ea04412b152bebdfeae88d7c', 1, NULL, NULL, 'waiting', 'default', false, NULL, 1, NULL, NULL, NULL, '2027-01-01 04:58:20.676749+00', NULL, 'armed', NULL, 1, 1, 'worker-19671-c87b', true, false, false, '2027-01-01 03:58:20.726477+00', NULL, '2027-01-01 03:59:00.726479+00', NULL, NULL, NULL, false, false, '2027-01-01 03:58:20.676749+00', '2027-01-01 03:58:20.726479+00', NULL);
INSERT INTO skillyard.calls VALUES ('01a2cf66-0c4c-7607-96f9-32c8cd59fb49', '01a2cf66-0c4c-7370-987a-e45b731090cd', NULL, NULL, '{}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', NULL, 'flow', 11, '1.0.0', 'none', false, 30, '00-9553394378b3d3a13c105b3a6191b7ba-0000000000000000-01', NULL, NULL, '{"amount":300}', NULL, NULL, '\xd9330b8d85703a988fcc2902a41423b73c0a8a78', '\x92ee219fed98ca8084169b44d2af8148ad4f7844', 1, NULL, NULL, 'waiting', 'default', false, NULL, 1, NULL, NULL, NULL, '2027-01-01 04:58:21.305735+00', NULL, NULL, NULL, 1, 1, 'worker-19671-c87b', true, false, false, '2027-01-01 03:58:21.329284+00', NULL, '2027-01-01 03:59:02.322902+00', NULL, NULL, NULL, false, false, '2027-01-01 03:58:21.305735+00', '2027-01-01 03:58:21.329286+00', NULL);
INSERT INTO skillyard.calls VALUES ('01a2cf66-1094-7a0a-9af1-1a800abd4717', '01a2cf66-0c4c-7370-987a-e45b731090cd', NULL, '01a2cf66-0c4c-7607-96f9-32c8cd59fb49', '{01a2cf66-0c4c-7607-96f9-32c8cd59fb49}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', NULL, 'reserve', 8, '1.0.0', 'once', false, 30, '00-9553394378b3d3a13c105b3a6191b7ba-96f932c8cd59fb49-01', 'seat', NULL, '{"order":"for 300"}', NULL, NULL, '\xd81c662f0cba5b4d083c086df9b51f3a310770b3', '\xd930608b6559fd0439358a9a6f52d495cb85a3d3', 1, NULL, NULL, 'succeeded', 'default', false, NULL, NULL, NULL, NULL, NULL, '2027-01-01 04:58:21.305735+00', NULL, NULL, NULL, 1, 1, 'worker-19671-c87b', false, false, false, '2027-01-01 03:58:22.371848+00', NULL, NULL, '{"seat":"12A"}', NULL, NULL, false, false, '2027-01-01 03:58:22.370687+00', '2027-01-01 03:58:22.371849+00', '2027-01-01 03:58:22.384089+00');
INSERT INTO skillyard.calls VALUES ('01a2cf66-10d2-7c2a-b401-917f31d5b238', '01a2cf66-0c4c-7370-987a-e45b731090cd', NULL, '01a2cf66-0c4c-7607-96f9-32c8cd59fb49', '{01a2cf66-0c4c-7607-96f9-32c8cd59fb49}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', NULL, 'pay', 5, '1.0.0', 'once', false, 30, '00-9553394378b3d3a13c105b3a6191b7ba-96f932c8cd59fb49-01', 'paid', NULL, '{"card":"***","amount":600}', '{"arguments":"{\"card\":\"4000000000000002\",\"amount\":600}","values":["4000000000000002"]}', NULL, '\x44d047a2f786f303926fc0fbc523ed860b0cc5c4', '\xb2f93b999a69bdb28e38c62d4ec49c59339f5909', 1, NULL, NULL, 'awaiting_approval', 'default', false, NULL, NULL, '2027-01-02 03:58:22.427368+00', NULL, NULL, '2027-01-01 04:58:21.305735+00', NULL, NULL, NULL, 0, 0, NULL, false, false, false, NULL, NULL, NULL, NULL, NULL, NULL, false, false, '2027-01-01 03:58:22.427368+00', NULL, NULL);
INSERT INTO skillyard.calls VALUES ('01a2cf66-12df-7f5d-9095-bd7a4908003e', '01a2cf66-12df-7d20-b737-54f66379c96b', NULL, NULL, '{}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', NULL, 'refund', 6, '1.0.0', 'idempotent', false, 30, '00-c32b9f22ea126e74e3393527994c0523-0000000000000000-01', NULL, NULL, '{}', NULL, NULL, '\x69d9febfdd6012e5132700fd675b4c59f8adf9be', '\xb7e8ad267e2447c20084c1bb0f33efc84af97c92', 1, NULL, NULL, 'queued', 'default', false, NULL, NULL, '2027-01-01 04:01:56.34417+00', NULL, NULL, '2027-01-01 04:58:22.962145+00', NULL, NULL, NULL, 1, 1, 'worker-19671-c87b', false, false, false, '2027-01-01 03:58:22.967312+00', NULL, '2027-01-01 03:59:03.257485+00', NULL, NULL, NULL, false, false, '2027-01-01 03:58:22.962145+00', '2027-01-01 03:58:22.967314+00', NULL);
INSERT INTO skillyard.calls VALUES ('01a2cf66-1170-7855-9eb2-9e6ae79649a6', '01a2cf66-1170-75f3-9713-616a71dbde90', NULL, NULL, '{}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', NULL, 'broken', 1, '1.0.0', 'none', true, 30, '00-33bbc789e49168e07204a921a3b232c5-0000000000000000-01', NULL, NULL, '{}', NULL, NULL, '\x69d9febfdd6012e5132700fd675b4c59f8adf9be', '\x38a91563dc3d66b7f2c37c3f1f31ba4f5bc923e9', 1, NULL, NULL, 'failed', 'default', false, NULL, NULL, NULL, NULL, NULL, '2027-01-01 04:58:22.589452+00', NULL, NULL, NULL, 1, 1, 'worker-19671-c87b', false, false, false, '2027-01-01 03:58:22.607861+00', NULL, NULL, NULL, 'exception', '{"code":"exception","message":"broken raised ZeroDivisionError.","retryable":true,"details":{}}', false, false, '2027-01-01 03:58:22.589452+00', '2027-01-01 03:58:22.607864+00', '2027-01-01 03:58:22.926672+00');
INSERT INTO skillyard.calls VALUES ('01a2cf66-14fc-7471-bb6b-01f179e501c6', '01a2cf66-14fc-72a3-8f0b-400d5d15e44f', NULL, NULL, '{}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', NULL, 'echo', 2, '1.0.0', 'none', true, 30, '00-b51ca4936a5cdb03fd2fafd40b2967fd-0000000000000000-01', NULL, NULL, '{"big":1000000000000000000000000000000}', NULL, NULL, '\x22b7081e7db1e44d51649194742d2e921c755c6f', '\xa943f4028987f2955f0f40089d435d4d28a8a179', 1, 'first', NULL, 'queued', 'default', false, NULL, NULL, NULL, '2027-01-01 03:58:23.490246+00', NULL, '2027-01-01 04:58:23.490246+00', NULL, NULL, NULL, 0, 0, NULL, false, false, false, NULL, NULL, NULL, NULL, NULL, NULL, false, false, '2027-01-01 03:58:23.490246+00', NULL, NULL);
INSERT INTO skillyard.calls VALUES ('01a2cf66-1465-7ec2-9ccf-2f88649aa029', '01a2cf66-1465-7c68-b797-adeb9ae7aa83', NULL, NULL, '{}', 'admin', '8b4b3670-1de2-4534-b5e6-a749326acf17', NULL, 'slow', 9, '1.0.0', 'none', true, 30, '00-3286a750221dca5ddbe8c10e8fd0e063-0000000000000000-01', NULL, NULL, '{}', NULL, NULL, '\x69d9febfdd6012e5132700fd675b4c59f8adf9be', '\x53d4ca1f883626049ab74bdce69e7cc57ada12d6', 1, NULL, NULL, 'running', 'default', false, NULL, NULL, NULL, NULL, NULL, '2027-01-01 04:58:23.341532+00', NULL, NULL, NULL, 1, 1, 'worker-19671-c87b', false, false, false, '2027-01-01 03:58:23.36341+00', '2027-01-01 03:58:33.372833+00', '2027-01-01 03:59:03.372833+00', NULL, NULL, NULL, false, false, '2027-01-01 03:58:23.341532+00', '2027-01-01 03:58:23.363412+00', NULL);


--
-- Data for Name: console_links; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: console_sign_ins; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: counters; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.counters VALUES ('calls', 'mail', 'outcome_unknown skill_fault', 1, 0);
INSERT INTO skillyard.counters VALUES ('calls', 'notes', 'succeeded ', 1, 0);
INSERT INTO skillyard.counters VALUES ('duration', 'mail', '11', 1, 113.22200000000001);
INSERT INTO skillyard.counters VALUES ('duration', 'notes', '13', 1, 257.72);
INSERT INTO skillyard.counters VALUES ('queue_wait', 'default', '8', 1, 9.241);
INSERT INTO skillyard.counters VALUES ('calls', 'reserve', 'succeeded ', 2, 0);
INSERT INTO skillyard.counters VALUES ('duration', 'reserve', '12', 1, 182.077);
INSERT INTO skillyard.counters VALUES ('duration', 'reserve', '9', 1, 30.569);
INSERT INTO skillyard.counters VALUES ('queue_wait', 'default', '10', 2, 99.467);
INSERT INTO skillyard.counters VALUES ('queue_wait', 'default', '9', 1, 17.711000000000002);


--
-- Data for Name: dependencies; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.dependencies VALUES ('trip', 'pay');
INSERT INTO skillyard.dependencies VALUES ('trip', 'release');
INSERT INTO skillyard.dependencies VALUES ('trip', 'reserve');
INSERT INTO skillyard.dependencies VALUES ('flow', 'pay');
INSERT INTO skillyard.dependencies VALUES ('flow', 'reserve');


--
-- Data for Name: drafts; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.drafts VALUES ('01a2cf66-055a-7da8-abb8-eb23ec585355', 'sketch', 'admin', 'name: sketch
version: 1.0.0
description: Reserves a seat, and then pays for it.
input_schema: {type: object, properties: {amount: {type: integer}}, required: [amount]}
execute:
  runtime: workflow
  steps:
    - id: seat
      call: reserve
      with: {order: "for ${args.amount}"}
    - id: paid
      call: pay
      with: {card: "4000000000000002", amount: "${args.amount * 2}"}
', 1, 'editing', '2027-01-01 03:58:19.487179+00', NULL, NULL, NULL, NULL, NULL);


--
-- Data for Name: embeddings; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: endings; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.endings VALUES ('01a2cf66-1094-7a0a-9af1-1a800abd4717', 1, true, 'reserve', '1.0.0', 'default', 'succeeded', NULL, '2027-01-01 03:58:22.370687+00', '2027-01-01 03:58:22.371849+00', '2027-01-01 03:58:22.384089+00');
INSERT INTO skillyard.endings VALUES ('01a2cf66-1170-7855-9eb2-9e6ae79649a6', 1, true, 'broken', '1.0.0', 'default', 'failed', 'exception', '2027-01-01 03:58:22.589452+00', '2027-01-01 03:58:22.607864+00', '2027-01-01 03:58:22.926672+00');


--
-- Data for Name: installation; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.installation VALUES ('\x28342f549756426bb84b482dce289a276fa3b63273674a8eb55a3fd5b9d9cc46');


--
-- Data for Name: memories; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.memories VALUES ('admin', 'notes', 'user:ann', 'note', '"靠窗 seat"', 'note 靠窗 seat', '2027-01-01 03:58:18.313295+00');


--
-- Data for Name: outbox; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: rate_turns; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: releases; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.releases VALUES ('broken', 1, 1, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('echo', 1, 2, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('mail', 1, 3, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('notes', 1, 4, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('pay', 1, 5, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('refund', 1, 6, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('release', 1, 7, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('reserve', 1, 8, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('slow', 1, 9, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('trip', 1, 10, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('flow', 2, 11, NULL, 0, '{}');
INSERT INTO skillyard.releases VALUES ('notes', 3, 12, NULL, 0, '{}');


--
-- Data for Name: requests; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.requests VALUES ('01a2cf65-ffa3-78ef-851f-1f74439dab7d', 'admin', '01a2cf65-ff9e-7d0e-b71f-2c61295425f1', 'ann', 2, 25, 3, 3600, 1, 0, 0, '00-a992516e716bc62fac252a599d02d4d7-0000000000000000-01', '2027-01-01 03:58:18.026574+00');
INSERT INTO skillyard.requests VALUES ('01a2cf66-0564-7206-a9f9-dee83822db99', 'admin', NULL, 'ann', 3, 25, 3, 3600, 1, 0, 0, '00-75a8103d5622bd761bcc637cdc047a81-0000000000000000-01', '2027-01-01 03:58:19.502966+00');
INSERT INTO skillyard.requests VALUES ('01a2cf66-05f6-7cab-9515-3ea7012ea34a', 'admin', NULL, 'ann', 3, 25, 3, 3600, 3, 1, 0, '00-69bdd4a8247cd0811bd97051c4f4d823-0000000000000000-01', '2027-01-01 03:58:19.646682+00');
INSERT INTO skillyard.requests VALUES ('01a2cf66-09f6-719d-a38e-842d66bafb0d', 'admin', NULL, 'bob', 3, 25, 3, 3600, 3, 1, 0, '00-4a4fe90aa63caa8edeefb7ff821ac355-0000000000000000-01', '2027-01-01 03:58:20.676749+00');
INSERT INTO skillyard.requests VALUES ('01a2cf66-0c4c-7370-987a-e45b731090cd', 'admin', NULL, NULL, 3, 25, 3, 3600, 3, 0, 0, '00-9553394378b3d3a13c105b3a6191b7ba-0000000000000000-01', '2027-01-01 03:58:21.305735+00');
INSERT INTO skillyard.requests VALUES ('01a2cf66-1170-75f3-9713-616a71dbde90', 'admin', NULL, NULL, 3, 25, 3, 3600, 1, 0, 0, '00-33bbc789e49168e07204a921a3b232c5-0000000000000000-01', '2027-01-01 03:58:22.589452+00');
INSERT INTO skillyard.requests VALUES ('01a2cf66-12df-7d20-b737-54f66379c96b', 'admin', NULL, NULL, 3, 25, 3, 3600, 1, 0, 0, '00-c32b9f22ea126e74e3393527994c0523-0000000000000000-01', '2027-01-01 03:58:22.962145+00');
INSERT INTO skillyard.requests VALUES ('01a2cf66-1465-7c68-b797-adeb9ae7aa83', 'admin', NULL, NULL, 3, 25, 3, 3600, 1, 0, 0, '00-3286a750221dca5ddbe8c10e8fd0e063-0000000000000000-01', '2027-01-01 03:58:23.341532+00');
INSERT INTO skillyard.requests VALUES ('01a2cf66-14fc-72a3-8f0b-400d5d15e44f', 'admin', NULL, NULL, 3, 25, 3, 3600, 1, 0, 0, '00-b51ca4936a5cdb03fd2fafd40b2967fd-0000000000000000-01', '2027-01-01 03:58:23.490246+00');


--
-- Data for Name: revisions; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.revisions VALUES (1, '2027-01-01 03:58:16.501929+00');
INSERT INTO skillyard.revisions VALUES (2, '2027-01-01 03:58:17.724961+00');
INSERT INTO skillyard.revisions VALUES (3, '2027-01-01 03:58:19.149615+00');


--
-- Data for Name: route_calls; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: routes; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: sessions; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.sessions VALUES ('01a2cf65-ff9e-7d0e-b71f-2c61295425f1', 'admin', 'ann', 2, '{}', NULL, '2027-01-01 03:58:18.015044+00');


--
-- Data for Name: skill_versions; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.skill_versions VALUES (1, 'broken', '1.0.0', 1, '878f94e053ac650fdce3cfef2c7eaa60fc9ef52896d73f50740174668a1e2922', 'b92df117362e1446c1dadb5bd43953fbb30b44fc36c69aa54102eb1f07b6a550', '{"name":"broken","version":"1.0.0","description":"Does what the test of broken needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","additionalProperties":true},"output_schema":null,"uses":[],"effects":"none","approval":null,"retry":{"attempts":1,"backoff_seconds":0.5},"breaker":{"failures":1,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'none', false, false, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (2, 'echo', '1.0.0', 1, 'f3e4c6da0a827bbda7a9289b672ca7da63ec18bd84e21c90f25da31ab54e7191', '32616ae751f298376a71403fadb176d7fe18b3fdbb21d9b9df8486ade4bffd07', '{"name":"echo","version":"1.0.0","description":"Does what the test of echo needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","additionalProperties":true},"output_schema":null,"uses":[],"effects":"none","approval":null,"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'none', false, false, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (3, 'mail', '1.0.0', 1, '66017414138d3a0a7a01e757ed03300b500a87c120303dc094b04ee448af4e2d', '5ec6f02fc11732b5f97a2862be65d2e54b9cf970441c3036886a59610e2ceff1', '{"name":"mail","version":"1.0.0","description":"Does what the test of mail needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","additionalProperties":true},"output_schema":null,"uses":[],"effects":"once","approval":null,"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'once', false, false, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (4, 'notes', '1.0.0', 1, 'db3b01574fcdbac50f745f8f51bb4e1ec847bb2a159f427d9fe83758a6e4233c', '7eea09fd782a06efe81be5ad73f60b44d66745862b88c3660cc174c4fb0adb1a', '{"name":"notes","version":"1.0.0","description":"Does what the test of notes needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","additionalProperties":true},"output_schema":null,"uses":[],"effects":"idempotent","approval":null,"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'idempotent', false, false, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (5, 'pay', '1.0.0', 1, '27b5e77a4b30698b95eb9a8a8b94118cc0428e2802c99316903ded1ce58bfa6e', '9e0d2fbdbfc591a4513d2616c1e4fd05ac2b8b197290584cd4bc20e5a40b32c4', '{"name":"pay","version":"1.0.0","description":"Does what the test of pay needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","properties":{"card":{"type":"string","writeOnly":true},"amount":{}}},"output_schema":null,"uses":[],"effects":"once","approval":{"when":"args.amount > 100","expires_seconds":86400.0},"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'once', false, true, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (6, 'refund', '1.0.0', 1, '638465e8d59612dbf377b777d7a855dbc15b6a367ed7dc0933f1283828623963', '982709e50aa2e8e9b72f5d7c130d73191faf61f0596ce67f86900ffc1e1fe630', '{"name":"refund","version":"1.0.0","description":"Does what the test of refund needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","additionalProperties":true},"output_schema":null,"uses":[],"effects":"idempotent","approval":null,"retry":{"attempts":2,"backoff_seconds":200.0},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'idempotent', false, false, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (7, 'release', '1.0.0', 1, '8390258a22456a31c067fc7579156c5a4db436837b37998969e7877f74641c63', '26a43fa6c041593f4226b1ea85dbf587afff24bdf3adaedfdac5df703f8ef380', '{"name":"release","version":"1.0.0","description":"Does what the test of release needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","additionalProperties":true},"output_schema":null,"uses":[],"effects":"once","approval":null,"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'once', false, false, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (8, 'reserve', '1.0.0', 1, 'e8850988b49315780d3d08a6f81504765625797e7e30e7ab967755001aa50652', '9f6d1cb169b034f4d42cd171c1c061e7b256c88d7a932da2357ba8aed3000e40', '{"name":"reserve","version":"1.0.0","description":"Does what the test of reserve needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","additionalProperties":true},"output_schema":null,"uses":[],"effects":"once","approval":null,"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'once', false, false, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (9, 'slow', '1.0.0', 1, '93c3bd32b6e23c88cdc04fb1ad43943390e9875cf8319a43bac1e5c566ea8e0c', '757f9d9b1a8439a9d2353107f5ae5163acd6ebd56a007018db5c15f9b972e286', '{"name":"slow","version":"1.0.0","description":"Does what the test of slow needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","additionalProperties":true},"output_schema":null,"uses":[],"effects":"none","approval":null,"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'none', false, false, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (10, 'trip', '1.0.0', 1, 'fac1ce87049f4e777ff5520bc3894fdb8e6f87dc5d0ac5effebc4e20d1d8b4ee', '70b8fcb3f270ae4b61c54a04198ce10e5ba65d662217bdf0c69f028a3c8b6f8c', '{"name":"trip","version":"1.0.0","description":"Does what the test of trip needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","properties":{"card":{"type":"string","writeOnly":true},"amount":{}}},"output_schema":null,"uses":["reserve","release","pay"],"effects":"none","approval":null,"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{"pay": null, "release": null, "reserve": null}', 'none', false, false, false, '2027-01-01 03:58:16.501929+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (11, 'flow', '1.0.0', 2, '4f01ada7a2ffd7611d89bba533dea21175756fa3211513331b6f999f3a0b6f61', '8739c76e681f900923b900c9df0ef75cf421d39cabb54650c4b9ad19b6a76d85', '{"name":"flow","version":"1.0.0","description":"Reserves a seat, and then pays for it.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","properties":{"amount":{"type":"integer"}},"required":["amount"]},"output_schema":null,"uses":["pay","reserve"],"effects":"none","approval":null,"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"workflow","hosts":[],"steps":[{"id":"seat","call":"reserve","with":{"order":"for ${args.amount}"}},{"id":"paid","call":"pay","with":{"card":"4000000000000002","amount":"${args.amount * 2}"}}],"test_run":null,"timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{"pay": null, "reserve": null}', 'none', false, false, false, '2027-01-01 03:58:17.724961+00', 'admin', DEFAULT, DEFAULT);
INSERT INTO skillyard.skill_versions VALUES (12, 'notes', '1.1.0', 3, '3edbb6ad0842b295e88c36166c147fdc2f2f3c5699fca0f761b4ba4f4ee8fa71', 'f817c362d37a03b2f9c5de2e342e13790f3bdf29fab3aaa81d9d381d5b9c131a', '{"name":"notes","version":"1.1.0","description":"Does what the test of notes needs.","examples":[],"owner":null,"category":null,"exposure":"cold","input_schema":{"type":"object","additionalProperties":true},"output_schema":null,"uses":[],"effects":"idempotent","approval":null,"retry":{"attempts":3,"backoff_seconds":0.5},"breaker":{"failures":5,"cooldown_seconds":60.0},"rate_limit":null,"max_concurrency":null,"cache":null,"sla":null,"polling":false,"execute":{"runtime":"python","entry":"run.py:run","timeout_seconds":30.0,"memory_mb":512,"allowed_actions":[],"secrets":[],"optional_secrets":[],"requirements":[],"queue":"default","network":true,"read_paths":[],"write_paths":[]}}', NULL, NULL, '{}', 'idempotent', false, false, false, '2027-01-01 03:58:19.149615+00', 'admin', DEFAULT, DEFAULT);


--
-- Data for Name: skills; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.skills VALUES ('broken', false, NULL);
INSERT INTO skillyard.skills VALUES ('echo', false, NULL);
INSERT INTO skillyard.skills VALUES ('mail', false, NULL);
INSERT INTO skillyard.skills VALUES ('notes', false, NULL);
INSERT INTO skillyard.skills VALUES ('pay', false, NULL);
INSERT INTO skillyard.skills VALUES ('refund', false, NULL);
INSERT INTO skillyard.skills VALUES ('release', false, NULL);
INSERT INTO skillyard.skills VALUES ('reserve', false, NULL);
INSERT INTO skillyard.skills VALUES ('slow', false, NULL);
INSERT INTO skillyard.skills VALUES ('trip', false, NULL);
INSERT INTO skillyard.skills VALUES ('flow', false, NULL);


--
-- Data for Name: steps; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.steps VALUES ('01a2cf65-ffa3-7b8a-a7be-da11c6283dc2', 'memory:f60b10cf1013d0cb6e6bc8376a07deff396a75c5', 1, 'null');
INSERT INTO skillyard.steps VALUES ('01a2cf65-ffa3-7b8a-a7be-da11c6283dc2', 'memory:ff06490ff8eef848af9b5d14e0c6fb7ad82fab5e', 1, '{"found":true,"value":"靠窗 seat"}');
INSERT INTO skillyard.steps VALUES ('01a2cf66-05f6-7f3c-a7c4-718429dc8ee9', 'step:order', 1, '"e3bc868a5e5642a5b76a87c9b8017538"');
INSERT INTO skillyard.steps VALUES ('01a2cf66-09f6-74e0-bf23-83a0e6fbf9e8', 'step:order', 1, '"4dc36b3a4c434f138b61bc4a39859b09"');


--
-- Data for Name: tallies; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.tallies VALUES ('hour', '2027-01-01 03:00:00+00', 'mail', '1.0.0', 'outcome_unknown', 'exception', 174, 1, 113.22200000000001);
INSERT INTO skillyard.tallies VALUES ('day', '2027-01-01 00:00:00+00', '*', '', 'succeeded', '', 193, 1, 257.72);
INSERT INTO skillyard.tallies VALUES ('minute', '2027-01-01 03:58:00+00', '*', '', 'succeeded', '', 193, 1, 257.72);
INSERT INTO skillyard.tallies VALUES ('minute', '2027-01-01 03:58:00+00', 'mail', '1.0.0', 'outcome_unknown', 'exception', 174, 1, 113.22200000000001);
INSERT INTO skillyard.tallies VALUES ('day', '2027-01-01 00:00:00+00', '*', '', 'outcome_unknown', 'exception', 175, 1, 113.22200000000001);
INSERT INTO skillyard.tallies VALUES ('hour', '2027-01-01 03:00:00+00', '*', '', 'outcome_unknown', 'exception', 174, 1, 113.22200000000001);
INSERT INTO skillyard.tallies VALUES ('minute', '2027-01-01 03:58:00+00', 'notes', '1.0.0', 'succeeded', '', 193, 1, 257.72);
INSERT INTO skillyard.tallies VALUES ('day', '2027-01-01 00:00:00+00', 'notes', '1.0.0', 'succeeded', '', 193, 1, 257.72);
INSERT INTO skillyard.tallies VALUES ('minute', '2027-01-01 03:58:00+00', '*', '', 'outcome_unknown', 'exception', 174, 1, 113.22200000000001);
INSERT INTO skillyard.tallies VALUES ('hour', '2027-01-01 03:00:00+00', 'notes', '1.0.0', 'succeeded', '', 193, 1, 257.72);
INSERT INTO skillyard.tallies VALUES ('day', '2027-01-01 00:00:00+00', 'mail', '1.0.0', 'outcome_unknown', 'exception', 175, 1, 113.22200000000001);
INSERT INTO skillyard.tallies VALUES ('hour', '2027-01-01 03:00:00+00', '*', '', 'succeeded', '', 193, 1, 257.72);
INSERT INTO skillyard.tallies VALUES ('hour', '2027-01-01 03:00:00+00', 'reserve', '1.0.0', 'succeeded', '', 185, 1, 182.077);
INSERT INTO skillyard.tallies VALUES ('minute', '2027-01-01 03:58:00+00', '*', '', 'succeeded', '', 143, 1, 30.569);
INSERT INTO skillyard.tallies VALUES ('day', '2027-01-01 00:00:00+00', 'reserve', '1.0.0', 'succeeded', '', 143, 1, 30.569);
INSERT INTO skillyard.tallies VALUES ('minute', '2027-01-01 03:58:00+00', 'reserve', '1.0.0', 'succeeded', '', 185, 1, 182.077);
INSERT INTO skillyard.tallies VALUES ('hour', '2027-01-01 03:00:00+00', '*', '', 'succeeded', '', 185, 1, 182.077);
INSERT INTO skillyard.tallies VALUES ('day', '2027-01-01 00:00:00+00', 'reserve', '1.0.0', 'succeeded', '', 185, 1, 182.077);
INSERT INTO skillyard.tallies VALUES ('hour', '2027-01-01 03:00:00+00', '*', '', 'succeeded', '', 143, 1, 30.569);
INSERT INTO skillyard.tallies VALUES ('day', '2027-01-01 00:00:00+00', '*', '', 'succeeded', '', 185, 1, 182.077);
INSERT INTO skillyard.tallies VALUES ('minute', '2027-01-01 03:58:00+00', '*', '', 'succeeded', '', 185, 1, 182.077);
INSERT INTO skillyard.tallies VALUES ('hour', '2027-01-01 03:00:00+00', 'reserve', '1.0.0', 'succeeded', '', 143, 1, 30.569);
INSERT INTO skillyard.tallies VALUES ('minute', '2027-01-01 03:58:00+00', 'reserve', '1.0.0', 'succeeded', '', 143, 1, 30.569);
INSERT INTO skillyard.tallies VALUES ('day', '2027-01-01 00:00:00+00', '*', '', 'succeeded', '', 143, 1, 30.569);


--
-- Data for Name: test_versions; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: tickets; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Data for Name: undos; Type: TABLE DATA; Schema: skillyard; Owner: -
--

INSERT INTO skillyard.undos VALUES ('01a2cf66-06a0-725c-98e3-8b962a43f915', '01a2cf66-05f6-7f3c-a7c4-718429dc8ee9', 'release', '{"arguments":"{\"skill\":\"release\",\"arguments\":{\"seat\":null},\"from_result\":[[[\"seat\"],[\"seat\"]]]}","values":["4242424242424242"]}', 1, false, NULL);
INSERT INTO skillyard.undos VALUES ('01a2cf66-0ae6-7bcc-94a3-d4fe6d8b7203', '01a2cf66-09f6-74e0-bf23-83a0e6fbf9e8', 'release', '{"arguments":"{\"skill\":\"release\",\"arguments\":{\"seat\":null},\"from_result\":[[[\"seat\"],[\"seat\"]]]}","values":["4242424242424242"]}', 1, false, NULL);


--
-- Data for Name: workers; Type: TABLE DATA; Schema: skillyard; Owner: -
--



--
-- Name: audit_id_seq; Type: SEQUENCE SET; Schema: skillyard; Owner: -
--

SELECT pg_catalog.setval('skillyard.audit_id_seq', 13, true);


--
-- Name: outbox_id_seq; Type: SEQUENCE SET; Schema: skillyard; Owner: -
--

SELECT pg_catalog.setval('skillyard.outbox_id_seq', 1, false);


--
-- Name: skill_versions_id_seq; Type: SEQUENCE SET; Schema: skillyard; Owner: -
--

SELECT pg_catalog.setval('skillyard.skill_versions_id_seq', 12, true);


--
-- Name: skillyard_migrations skillyard_migrations_pkc; Type: CONSTRAINT; Schema: public; Owner: -
--

ALTER TABLE ONLY public.skillyard_migrations
    ADD CONSTRAINT skillyard_migrations_pkc PRIMARY KEY (version_num);


--
-- Name: alerts alerts_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.alerts
    ADD CONSTRAINT alerts_pkey PRIMARY KEY (id);


--
-- Name: api_keys api_keys_hash_key; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.api_keys
    ADD CONSTRAINT api_keys_hash_key UNIQUE (hash);


--
-- Name: api_keys api_keys_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.api_keys
    ADD CONSTRAINT api_keys_pkey PRIMARY KEY (id);


--
-- Name: api_keys api_keys_prefix_key; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.api_keys
    ADD CONSTRAINT api_keys_prefix_key UNIQUE (prefix);


--
-- Name: approvals approvals_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.approvals
    ADD CONSTRAINT approvals_pkey PRIMARY KEY (call_id);


--
-- Name: attempts attempts_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.attempts
    ADD CONSTRAINT attempts_pkey PRIMARY KEY (call_id, number);


--
-- Name: audit audit_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.audit
    ADD CONSTRAINT audit_pkey PRIMARY KEY (id);


--
-- Name: batches batches_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);


--
-- Name: breakers breakers_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.breakers
    ADD CONSTRAINT breakers_pkey PRIMARY KEY (version_id);


--
-- Name: builtin_uses builtin_uses_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.builtin_uses
    ADD CONSTRAINT builtin_uses_pkey PRIMARY KEY (request_id, tool, digest);


--
-- Name: bundles bundles_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.bundles
    ADD CONSTRAINT bundles_pkey PRIMARY KEY (digest);


--
-- Name: cached_results cached_results_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.cached_results
    ADD CONSTRAINT cached_results_pkey PRIMARY KEY (key);


--
-- Name: calls calls_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.calls
    ADD CONSTRAINT calls_pkey PRIMARY KEY (id);


--
-- Name: console_links console_links_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.console_links
    ADD CONSTRAINT console_links_pkey PRIMARY KEY (hash);


--
-- Name: console_sign_ins console_sign_ins_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.console_sign_ins
    ADD CONSTRAINT console_sign_ins_pkey PRIMARY KEY (hash);


--
-- Name: counters counters_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.counters
    ADD CONSTRAINT counters_pkey PRIMARY KEY (name, subject, label);


--
-- Name: dependencies dependencies_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.dependencies
    ADD CONSTRAINT dependencies_pkey PRIMARY KEY (skill, dependency);


--
-- Name: drafts drafts_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.drafts
    ADD CONSTRAINT drafts_pkey PRIMARY KEY (id);


--
-- Name: embeddings embeddings_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.embeddings
    ADD CONSTRAINT embeddings_pkey PRIMARY KEY (model, version_id);


--
-- Name: installation installation_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.installation
    ADD CONSTRAINT installation_pkey PRIMARY KEY (digest_key);


--
-- Name: memories memories_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.memories
    ADD CONSTRAINT memories_pkey PRIMARY KEY (caller, skill, owner, key);


--
-- Name: outbox outbox_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.outbox
    ADD CONSTRAINT outbox_pkey PRIMARY KEY (id);


--
-- Name: rate_turns rate_turns_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.rate_turns
    ADD CONSTRAINT rate_turns_pkey PRIMARY KEY (call_id, claim);


--
-- Name: releases releases_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.releases
    ADD CONSTRAINT releases_pkey PRIMARY KEY (skill, revision);


--
-- Name: requests requests_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.requests
    ADD CONSTRAINT requests_pkey PRIMARY KEY (id);


--
-- Name: revisions revisions_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.revisions
    ADD CONSTRAINT revisions_pkey PRIMARY KEY (id);


--
-- Name: route_calls route_calls_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.route_calls
    ADD CONSTRAINT route_calls_pkey PRIMARY KEY (call_id);


--
-- Name: routes routes_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.routes
    ADD CONSTRAINT routes_pkey PRIMARY KEY (id);


--
-- Name: sessions sessions_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.sessions
    ADD CONSTRAINT sessions_pkey PRIMARY KEY (id);


--
-- Name: skill_versions skill_versions_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.skill_versions
    ADD CONSTRAINT skill_versions_pkey PRIMARY KEY (id);


--
-- Name: skill_versions skill_versions_skill_version_key; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.skill_versions
    ADD CONSTRAINT skill_versions_skill_version_key UNIQUE (skill, version);


--
-- Name: skills skills_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.skills
    ADD CONSTRAINT skills_pkey PRIMARY KEY (name);


--
-- Name: steps steps_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.steps
    ADD CONSTRAINT steps_pkey PRIMARY KEY (call_id, name, occurrence);


--
-- Name: tallies tallies_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.tallies
    ADD CONSTRAINT tallies_pkey PRIMARY KEY (grain, at, skill, version, status, error_code, bucket);


--
-- Name: test_versions test_versions_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.test_versions
    ADD CONSTRAINT test_versions_pkey PRIMARY KEY (id);


--
-- Name: tickets tickets_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.tickets
    ADD CONSTRAINT tickets_pkey PRIMARY KEY (id);


--
-- Name: undos undos_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.undos
    ADD CONSTRAINT undos_pkey PRIMARY KEY (call_id);


--
-- Name: workers workers_pkey; Type: CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (name);


--
-- Name: alerts_open; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE UNIQUE INDEX alerts_open ON skillyard.alerts USING btree (kind, subject) WHERE (recovered_at IS NULL);


--
-- Name: alerts_recovered; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX alerts_recovered ON skillyard.alerts USING btree (recovered_at) WHERE (recovered_at IS NOT NULL);


--
-- Name: batches_by_key; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE UNIQUE INDEX batches_by_key ON skillyard.batches USING btree (caller, idempotency_key);


--
-- Name: batches_of_request; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX batches_of_request ON skillyard.batches USING btree (request_id);


--
-- Name: cached_results_by_expiry; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX cached_results_by_expiry ON skillyard.cached_results USING btree (expires_at);


--
-- Name: calls_by_key; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE UNIQUE INDEX calls_by_key ON skillyard.calls USING btree (caller, idempotency_key) WHERE (idempotency_key IS NOT NULL);


--
-- Name: calls_due; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_due ON skillyard.calls USING btree (run_at) WHERE (run_at IS NOT NULL);


--
-- Name: calls_gone_wrong; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_gone_wrong ON skillyard.calls USING btree (status, id) WHERE (status = ANY (ARRAY['failed'::text, 'rejected'::text, 'cancelled'::text, 'outcome_unknown'::text]));


--
-- Name: calls_in_order; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_in_order ON skillyard.calls USING btree (created_at);


--
-- Name: calls_in_trouble; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_in_trouble ON skillyard.calls USING btree (id) WHERE ((attempts > 1) OR (status = ANY (ARRAY['failed'::text, 'outcome_unknown'::text])));


--
-- Name: calls_of_caller; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_of_caller ON skillyard.calls USING btree (caller, id);


--
-- Name: calls_of_parent; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE UNIQUE INDEX calls_of_parent ON skillyard.calls USING btree (parent_id, fingerprint, occurrence) WHERE (parent_id IS NOT NULL);


--
-- Name: calls_of_request; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_of_request ON skillyard.calls USING btree (request_id, arguments_digest);


--
-- Name: calls_of_session; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_of_session ON skillyard.calls USING btree (session_id, id) WHERE (session_id IS NOT NULL);


--
-- Name: calls_of_skill; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_of_skill ON skillyard.calls USING btree (skill, id);


--
-- Name: calls_of_skill_in_trouble; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_of_skill_in_trouble ON skillyard.calls USING btree (skill, id) WHERE ((attempts > 1) OR (status = ANY (ARRAY['failed'::text, 'outcome_unknown'::text])));


--
-- Name: calls_of_user; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_of_user ON skillyard.calls USING btree (user_id, id) WHERE (user_id IS NOT NULL);


--
-- Name: calls_open; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_open ON skillyard.calls USING btree (status, skill, id) WHERE ((finished_at IS NULL) OR (status = ANY (ARRAY['queued'::text, 'running'::text, 'waiting'::text, 'awaiting_approval'::text])));


--
-- Name: calls_undoing; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_undoing ON skillyard.calls USING btree (id) WHERE (undoing = 'under_way'::text);


--
-- Name: calls_unresolved; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX calls_unresolved ON skillyard.calls USING btree (arguments_digest) WHERE (status = 'outcome_unknown'::text);


--
-- Name: console_links_by_expiry; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX console_links_by_expiry ON skillyard.console_links USING btree (expires_at);


--
-- Name: console_sign_ins_by_expiry; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX console_sign_ins_by_expiry ON skillyard.console_sign_ins USING btree (expires_at);


--
-- Name: dependencies_by_dependency; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX dependencies_by_dependency ON skillyard.dependencies USING btree (dependency);


--
-- Name: drafts_of_author; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX drafts_of_author ON skillyard.drafts USING btree (author);


--
-- Name: memories_of_owner; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX memories_of_owner ON skillyard.memories USING btree (owner);


--
-- Name: outbox_due; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX outbox_due ON skillyard.outbox USING btree (due_at) WHERE (due_at IS NOT NULL);


--
-- Name: outbox_of_alert; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE UNIQUE INDEX outbox_of_alert ON skillyard.outbox USING btree (alert_id, event);


--
-- Name: rate_turns_in_order; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX rate_turns_in_order ON skillyard.rate_turns USING btree (skill, at);


--
-- Name: releases_by_revision; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX releases_by_revision ON skillyard.releases USING btree (revision);


--
-- Name: requests_in_order; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX requests_in_order ON skillyard.requests USING btree (created_at);


--
-- Name: requests_of_session; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX requests_of_session ON skillyard.requests USING btree (session_id) WHERE (session_id IS NOT NULL);


--
-- Name: route_calls_of_route; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX route_calls_of_route ON skillyard.route_calls USING btree (route_id);


--
-- Name: routes_in_order; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX routes_in_order ON skillyard.routes USING btree (created_at);


--
-- Name: routes_of_caller; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX routes_of_caller ON skillyard.routes USING btree (caller, created_at);


--
-- Name: routes_of_conversation; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX routes_of_conversation ON skillyard.routes USING btree (COALESCE(session_id, request_id), created_at);


--
-- Name: sessions_in_order; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX sessions_in_order ON skillyard.sessions USING btree (created_at);


--
-- Name: skill_versions_by_revision; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX skill_versions_by_revision ON skillyard.skill_versions USING btree (revision);


--
-- Name: skills_disabled; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX skills_disabled ON skillyard.skills USING btree (name) WHERE disabled;


--
-- Name: tickets_by_digest; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX tickets_by_digest ON skillyard.tickets USING btree (digest);


--
-- Name: tickets_by_holder; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX tickets_by_holder ON skillyard.tickets USING btree (holder);


--
-- Name: undos_of_parent; Type: INDEX; Schema: skillyard; Owner: -
--

CREATE INDEX undos_of_parent ON skillyard.undos USING btree (parent_id);


--
-- Name: calls note_ending; Type: TRIGGER; Schema: skillyard; Owner: -
--

CREATE TRIGGER note_ending AFTER UPDATE OF error_code, finished_at ON skillyard.calls FOR EACH ROW WHEN ((new.finished_at IS NOT NULL)) EXECUTE FUNCTION skillyard.note_ending();


--
-- Name: calls note_ending_at_admission; Type: TRIGGER; Schema: skillyard; Owner: -
--

CREATE TRIGGER note_ending_at_admission AFTER INSERT ON skillyard.calls FOR EACH ROW WHEN ((new.finished_at IS NOT NULL)) EXECUTE FUNCTION skillyard.note_ending();


--
-- Name: approvals approvals_call_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.approvals
    ADD CONSTRAINT approvals_call_id_fkey FOREIGN KEY (call_id) REFERENCES skillyard.calls(id) ON DELETE CASCADE;


--
-- Name: attempts attempts_call_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.attempts
    ADD CONSTRAINT attempts_call_id_fkey FOREIGN KEY (call_id) REFERENCES skillyard.calls(id) ON DELETE CASCADE;


--
-- Name: audit audit_revision_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.audit
    ADD CONSTRAINT audit_revision_fkey FOREIGN KEY (revision) REFERENCES skillyard.revisions(id);


--
-- Name: batches batches_request_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.batches
    ADD CONSTRAINT batches_request_id_fkey FOREIGN KEY (request_id) REFERENCES skillyard.requests(id) ON DELETE CASCADE;


--
-- Name: builtin_uses builtin_uses_request_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.builtin_uses
    ADD CONSTRAINT builtin_uses_request_id_fkey FOREIGN KEY (request_id) REFERENCES skillyard.requests(id) ON DELETE CASCADE;


--
-- Name: calls calls_request_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.calls
    ADD CONSTRAINT calls_request_id_fkey FOREIGN KEY (request_id) REFERENCES skillyard.requests(id) ON DELETE CASCADE;


--
-- Name: console_links console_links_key_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.console_links
    ADD CONSTRAINT console_links_key_id_fkey FOREIGN KEY (key_id) REFERENCES skillyard.api_keys(id) ON DELETE CASCADE;


--
-- Name: console_sign_ins console_sign_ins_key_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.console_sign_ins
    ADD CONSTRAINT console_sign_ins_key_id_fkey FOREIGN KEY (key_id) REFERENCES skillyard.api_keys(id) ON DELETE CASCADE;


--
-- Name: dependencies dependencies_skill_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.dependencies
    ADD CONSTRAINT dependencies_skill_fkey FOREIGN KEY (skill) REFERENCES skillyard.skills(name);


--
-- Name: embeddings embeddings_version_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.embeddings
    ADD CONSTRAINT embeddings_version_id_fkey FOREIGN KEY (version_id) REFERENCES skillyard.skill_versions(id) ON DELETE CASCADE;


--
-- Name: outbox outbox_alert_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.outbox
    ADD CONSTRAINT outbox_alert_id_fkey FOREIGN KEY (alert_id) REFERENCES skillyard.alerts(id) ON DELETE CASCADE;


--
-- Name: rate_turns rate_turns_call_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.rate_turns
    ADD CONSTRAINT rate_turns_call_id_fkey FOREIGN KEY (call_id) REFERENCES skillyard.calls(id) ON DELETE CASCADE;


--
-- Name: releases releases_candidate_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.releases
    ADD CONSTRAINT releases_candidate_fkey FOREIGN KEY (candidate) REFERENCES skillyard.skill_versions(id);


--
-- Name: releases releases_live_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.releases
    ADD CONSTRAINT releases_live_fkey FOREIGN KEY (live) REFERENCES skillyard.skill_versions(id);


--
-- Name: releases releases_revision_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.releases
    ADD CONSTRAINT releases_revision_fkey FOREIGN KEY (revision) REFERENCES skillyard.revisions(id);


--
-- Name: releases releases_skill_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.releases
    ADD CONSTRAINT releases_skill_fkey FOREIGN KEY (skill) REFERENCES skillyard.skills(name);


--
-- Name: route_calls route_calls_route_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.route_calls
    ADD CONSTRAINT route_calls_route_id_fkey FOREIGN KEY (route_id) REFERENCES skillyard.routes(id) ON DELETE CASCADE;


--
-- Name: skill_versions skill_versions_bundle_digest_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.skill_versions
    ADD CONSTRAINT skill_versions_bundle_digest_fkey FOREIGN KEY (bundle_digest) REFERENCES skillyard.bundles(digest);


--
-- Name: skill_versions skill_versions_revision_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.skill_versions
    ADD CONSTRAINT skill_versions_revision_fkey FOREIGN KEY (revision) REFERENCES skillyard.revisions(id);


--
-- Name: skill_versions skill_versions_skill_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.skill_versions
    ADD CONSTRAINT skill_versions_skill_fkey FOREIGN KEY (skill) REFERENCES skillyard.skills(name);


--
-- Name: steps steps_call_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.steps
    ADD CONSTRAINT steps_call_id_fkey FOREIGN KEY (call_id) REFERENCES skillyard.calls(id) ON DELETE CASCADE;


--
-- Name: undos undos_call_id_fkey; Type: FK CONSTRAINT; Schema: skillyard; Owner: -
--

ALTER TABLE ONLY skillyard.undos
    ADD CONSTRAINT undos_call_id_fkey FOREIGN KEY (call_id) REFERENCES skillyard.calls(id) ON DELETE CASCADE;


--
-- PostgreSQL database dump complete
--


