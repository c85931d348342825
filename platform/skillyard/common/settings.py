"""Every setting, read from `SKILLYARD_*` variables and then from the local stack's home."""

import os
import re
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from skillyard.errors import Invalid
from skillyard.sdk.local_stack import DEFAULT_HOME, read_address

MIB = 1024 * 1024

Address = Literal["url", "api_key", "database_url", "broker_url", "flower_url", "encryption_key"]


def _check_networks(text: str) -> str:
    """Given with commas or spaces between them, and kept with spaces."""
    return " ".join(str(ip_network(network)) for network in text.replace(",", " ").split())


def _check_hosts(text: str) -> str:
    hosts = text.lower().replace(",", " ").split()
    if not all(re.fullmatch(r"((\*\.)?[a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?", host) for host in hosts):
        raise ValueError("write each as HOST, HOST:PORT or *.DOMAIN, in ASCII and with no scheme or path")
    return " ".join(hosts)


def _check_keys(text: str) -> str:
    if any(len(key.strip()) < 32 for key in text.split(",")):
        raise ValueError("each key needs 32 random characters or more, as from `openssl rand -hex 32`")
    return text


def _check_variables(text: str) -> str:
    """Given and kept as the networks are."""
    for name in (names := text.replace(",", " ").split()):
        if not name.isidentifier():
            raise ValueError("give only the names of variables, such as HTTPS_PROXY,NO_PROXY")
        if name.upper().startswith("SKILLYARD_"):
            raise ValueError(f"{name} is the platform's own, and no skill may see it")
    return " ".join(names)


class Settings(BaseSettings):
    """`make reference` writes the manual's page from the fields' docstrings, with the comments as headings."""

    model_config = SettingsConfigDict(env_prefix="SKILLYARD_", env_ignore_empty=True, frozen=True)

    # Addresses and credentials
    home: Path = DEFAULT_HOME
    """The local stack's folder. It supplies `URL`, `API_KEY`, `DATABASE_URL`, `BROKER_URL`, `FLOWER_URL` and
    `ENCRYPTION_KEY` where they are not set."""
    url: str | None = None
    """The server's address, for the client and the commands."""
    api_key: str | None = Field(None, repr=False)
    """The API key, for the client and the commands."""
    database_url: str | None = Field(None, repr=False)
    """Postgres, as `postgresql://USER:PASSWORD@HOST/NAME`. For failover, name several hosts with commas
    between them."""
    database_direct_url: str | None = Field(None, repr=False)
    """The same database without a pooler such as PgBouncer in between, for notifications, `backup`,
    `restore` and `reader`."""
    broker_url: str | None = Field(None, repr=False)
    """Redis or Valkey, as `redis://:PASSWORD@HOST:6379/0`. Use `rediss://` for TLS, and `sentinel://` for
    Sentinel."""
    flower_url: str | None = Field(None, repr=False)
    """Flower's address as browsers reach it: `http://USER:PASSWORD@HOST:PORT`. `skillyard flower` takes its
    user, password and port from it. The console links to it, with the password only for an admin."""
    encryption_key: Annotated[str, AfterValidator(_check_keys)] | None = Field(None, repr=False)
    """Encrypts the secrets that are stored in Postgres. Every orchestrator and worker requires the same one,
    of 32 characters or more, as from `openssl rand -hex 32`. During a rotation, give several with commas
    between them: the first encrypts."""
    public_url: str | None = Field(None, pattern=r"^https?://[^\s/?#@]+(/[^\s?#]*)?$")
    """Where users' browsers reach the orchestrators, for sign-in and for links to connections, files and
    events. Unless it is set, that is `URL`, or else the address that the orchestrator listens on. Only
    orchestrators read it."""

    # Connections to the server and to Postgres
    database_connections: PositiveInt = 8
    """The size of each orchestrator's and worker's pool of Postgres connections. Each process opens two
    more."""
    max_connections: PositiveInt = 5000
    """The most HTTP connections that an orchestrator keeps open, and never more than its hard limit on open
    files less 384. Past that it closes the one that has been idle or half-sent for longest, and for a second
    at least. If there is none, the new one gets a 503."""
    request_timeout_seconds: float = Field(20, ge=0.1, le=3600)
    """A client gets a 408 if it takes longer to send a request's headers, or if its body stalls for as long."""

    # Sizes
    max_arguments_bytes: PositiveInt = MIB
    """The largest arguments of a call, as compact JSON in UTF-8. Larger ones are rejected as
    `invalid_arguments`, and a body three times as long is refused unread, with a 413."""
    max_result_bytes: PositiveInt = 16 * MIB
    """The largest result, counted in the same way. A larger one fails the call as `invalid_output`."""
    max_nesting: int = Field(100, ge=1, le=200)
    """How deeply arguments and results may be nested. Deeper ones count as too large."""
    max_bundle_bytes: PositiveInt = 32 * MIB
    """The most that a skill's files may take. `check` and `publish` refuse a larger skill."""
    max_publish_bytes: PositiveInt = 128 * MIB
    """The most that one `publish` may send. Each bundle counts once, as base64."""
    max_log_bytes: PositiveInt = 64 * 1024
    """How much of each attempt's log is kept."""

    # Admitting calls
    max_backlog: PositiveInt = 10_000
    """A caller with this many queued calls gets `overloaded` for new root calls."""
    max_rejections_per_request: PositiveInt = 100
    """How many rejected calls are recorded for one request. Later ones are answered as usual, but not
    recorded."""
    max_rejections_per_minute: PositiveInt = 1200
    """The same limit for each caller, in a minute, on each orchestrator."""
    condition_timeout_seconds: PositiveFloat = 2
    """The processor time that an approval's `when` may take. Past that, the call asks for approval."""

    # Waiting
    connection_wait_seconds: float = Field(3600, ge=0.1, le=30 * 86_400)
    """How long a call waits for its user to connect an account, and how long the link for that lasts."""
    event_keep_seconds: float = Field(7 * 86_400, ge=0.1, le=366 * 86_400)
    """How long an event is kept for a call to take, and its idempotency key is remembered."""

    # Workers
    worker_memory_mb: PositiveInt | None = None
    """The memory budget of a worker and all its processes. Unless it is set, that is three quarters of the
    container's or service's limit, or else half of the machine's memory."""
    idle_seconds: PositiveFloat = 300
    """A skill's process that has been idle for this long is stopped, however much memory is free."""
    lease_seconds: PositiveFloat = 10
    """How long a silent worker keeps its calls. After that they are retried or settled, according to their
    `effects`."""
    gather_width: PositiveInt = 8
    """How many children of one parent run at once in its slot."""
    load_timeout_seconds: PositiveFloat = 60
    """How long importing a skill may take, on a worker and in `check` and `publish`."""
    install_timeout_seconds: PositiveFloat = 600
    """How long installing a skill's requirements may take."""
    cache_dir: Path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "skillyard")
    """Holds unpacked skills, their requirements and each call's scratch folder. Unless it is set, that is
    `skillyard` in `XDG_CACHE_HOME` or `~/.cache`."""
    cache_mb: PositiveInt = 4096
    """When unpacked skills and requirements take more than this, the least recently used are removed."""

    # The sandbox
    sandbox: bool = True
    """`false` turns Landlock and the system call filter off, so that skills run with the worker's privileges.
    Without Landlock, a worker starts only if this is `false`."""
    blocked_networks: Annotated[str, AfterValidator(_check_networks)] = ""
    """More addresses and networks that skills may not reach, as in `10.0.0.0/8,127.0.0.0/8,::1`."""
    pass_variables: Annotated[str, AfterValidator(_check_variables)] = ""
    """The worker's environment variables that every skill is given, as in `HTTPS_PROXY,NO_PROXY`. A skill's
    own `env` prevails over them."""
    secrets_dir: Path | None = None
    """A folder with one file for each of the skills' secrets, named after it. A variable
    `SKILLYARD_SECRET_NAME` prevails over the file `NAME`."""

    # Tool calls and MCP
    max_batch_calls: PositiveInt = 2000
    """The most tool calls in one batch, or in one reply of a sub-agent's model."""
    max_answer_characters: int = Field(25_000, ge=1000)
    """A model is given only a preview of a result that is longer than this."""
    max_answer_media_bytes: PositiveInt = 5 * MIB
    """A part that would take a result past this much base64 or text becomes a stored file instead."""
    mcp_wait_seconds: PositiveFloat = 50
    """How long an MCP call waits for its result. The model is then told to fetch it later."""
    mcp_window_calls: PositiveInt = 1000
    """How many MCP calls that name no request each user may make in a sliding window. Rejected calls count,
    and each built-in tool has as many uses again."""
    mcp_window_seconds: PositiveFloat = 3600
    """The length of that window."""
    mcp_max_tools: int = Field(125, ge=0)
    """An MCP client that may call more skills than this is given the hot skills and tools to search for the
    others. With the three built-in tools the default makes 128, the most that OpenAI's API takes."""
    mcp_allowed_hosts: str = ""
    """The names that `/mcp` accepts in `Host` beside `localhost`, `127.0.0.1`, `[::1]` and that of
    `PUBLIC_URL`, with commas between them, or `*` for any. Unless it is set, any name is accepted over a network,
    and only those four over loopback."""
    mcp_allowed_origins: str = ""
    """The origins that `/mcp` accepts beside local ones, such as `https://app.example.com`, with commas
    between them. A request without `Origin` is accepted."""

    # Search
    embedding_model: str = Field("Xenova/all-MiniLM-L6-v2", repr=False)
    """The model that search compares meanings with. The default is English, int8 and 23 MB. Give `none`, the
    URL of an OpenAI-compatible endpoint such as `https://api.openai.com/v1`, a Hugging Face name, or a
    folder. The last two need `tokenizer.json`, and either `model_quantized.onnx` or `model.onnx`, at the top
    or in `onnx/`, or a plain BERT's `model.safetensors` and `config.json`."""
    multilingual_model: str | None = Field(None, repr=False)
    """A second model, in the same forms, for text that is not English. Unless it is set, that is
    `sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2`, or `none` if you have changed the first."""
    embedding_name: str | None = None
    """The name of the model at an endpoint. The endpoint is sent queries and skills' definitions."""
    embedding_api_key: str | None = Field(None, repr=False)
    """The endpoint's key."""
    embedding_timeout_seconds: PositiveFloat = 1.5
    """How long a search waits for the endpoint."""

    # Files
    file_store: str | None = Field(None, pattern=r"^s3://[^\s/?#@:]+(/[^\s?#]*)?$")
    """Where new files are kept, as `s3://BUCKET/PREFIX`. Unless it is set, they are kept in Postgres."""
    file_days: float = Field(7, gt=0, le=3650)
    """How long a file is kept, unless its upload says otherwise."""
    max_file_bytes: PositiveInt = 2048 * MIB
    """The largest file."""
    max_user_files_bytes: PositiveInt = 10 * 1024 * MIB
    """The most that all of one user's files may take."""
    max_caller_files_bytes: PositiveInt = 50 * 1024 * MIB
    """The most that all of one caller's files may take, with a user or without."""

    # Schedules and callbacks
    max_caller_schedules: int = Field(10_000, ge=0)
    """The most schedules of one caller, over all its users."""
    max_user_schedules: int = Field(100, ge=0)
    """The most schedules of one user."""
    max_user_scheduled_calls: int = Field(1000, ge=0)
    """The most open calls from `ctx.schedule` for one user. In each tenant, a caller's calls that name no
    user count as one user's."""
    callback_hosts: Annotated[str, AfterValidator(_check_hosts)] = ""
    """The hosts that a `callback_url` may name, with commas between them. Unless it is set, none may.
    `app.example.com` allows https on port 443, `*.example.com` the same for every name under it, and
    `backend:8080` http or https on that port."""

    # Sign-in
    oidc_issuer: str | None = None
    """The OpenID Connect provider, exactly as its discovery document gives it. Sign-in requires this and
    `PUBLIC_URL`, both with `https` unless they are on loopback."""
    oidc_client_id: str | None = Field(None, pattern=r"^[ -~]+$")
    """The console's client at the provider. Setting it turns sign-in to the console on."""
    oidc_client_secret: str | None = Field(None, pattern=r"^[ -~]+$", repr=False)
    """That client's secret. A public client has none."""
    oidc_scopes: str = "email profile"
    """The scopes that the console asks for beside `openid`."""
    oidc_subject_claim: str = "sub"
    """The claim that identifies a person for good. Of several, with commas between them, the first that is
    present is used. `email` counts only with `email_verified`. Changing this or the issuer makes everyone a
    new person."""
    oidc_groups_claim: str = "groups"
    """The claim that holds a person's group, or a list of them. A path such as `realm_access.roles` works."""
    oidc_groups: str | None = None
    """What each group gives in the console, as a JSON object. A group has a list of roles, as in
    `{"platform": ["admin"]}`, or an object with `roles`, `actions` and `secrets`, as a key has them."""
    oidc_sign_in_seconds: int = Field(12 * 3600, ge=1, le=30 * 86_400)
    """How long a person's sign-in lasts."""
    oidc_mcp_key: str | None = Field(None, repr=False)
    """The prefix of the API key that MCP access tokens act with, or the whole key. It must have only the role
    `call`. Setting it turns those tokens on."""
    oidc_mcp_groups: str = ""
    """The groups that may use MCP, with commas between them, or `*` for everyone to whom the provider gives
    such a token."""
    oidc_mcp_scope: str = Field("mcp", pattern=r"^[!#-\[\]-~]+$")
    """The scope that MCP clients are told to ask for. A token must have it, or its part after the last
    `/`."""
    oidc_mcp_audience: str | None = None
    """The audience that a token must have, if the provider does not name it `PUBLIC_URL/mcp`. It cannot be
    the console's client id."""
    oidc_mcp_tenant_claim: str | None = None
    """The claim that holds the `tenant_id`. A token must then have it."""

    # Monitoring and history
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages that are logged."""
    metrics_token: str | None = Field(None, min_length=16, repr=False)
    """A bearer token of 16 characters or more that opens `/metrics`, and nothing else."""
    trace_url: str | None = Field(None, pattern=r"^https?://\S*\{trace_id\}\S*$")
    """With this, the console links each request to its trace, as in
    `https://jaeger.example.com/trace/{trace_id}`."""
    webhook_url: str | None = Field(None, repr=False)
    """Where alerts are sent. Alerts from before it was set are not sent."""
    webhook_secret: str | None = Field(None, repr=False)
    """Signs the alerts, and is required with `WEBHOOK_URL` except for Slack. Make one with `echo
    "whsec_$(openssl rand -base64 32)"`."""
    webhook_format: Literal["standard", "slack"] | None = None
    """`slack` sends each alert's type and summary, notices of approvals included, as the `text` that an
    incoming webhook takes. Unless it is set, the format is `slack` for a URL at `hooks.slack.com`, and
    otherwise `standard`."""
    alert_interval_seconds: float = Field(5, ge=0.05, le=3600)
    """How often the orchestrators look for trouble. Trouble that passes between two looks raises no alert."""
    retention_days: float | None = Field(None, ge=1, le=3650)
    """Every ten minutes, the orchestrators delete requests that ended longer ago than this. Unless it is set,
    history is kept."""

    @property
    def has_oidc(self) -> bool:
        return bool(self.oidc_issuer or self.oidc_client_id or self.oidc_mcp_key)

    def address(self, name: Address) -> str:
        """The setting itself or, where it is not set, what the local stack wrote in its home."""
        return str(getattr(self, name) or read_address(self.home, name))


def load_settings(**given: Any) -> Settings:
    """Settings from the environment, overridden by whatever in `given` is not None."""
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problems = (f"SKILLYARD_{str(item['loc'][0]).upper()}: {item['msg']}" for item in error.errors())
        raise Invalid("; ".join(problems)) from None
