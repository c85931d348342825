"""The variables and files that uv is given when it runs in a sandbox."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

# What uv needs in order to find its configuration and reach the index. Build code sees these too.
UV_VARIABLES = re.compile(
    r"UV_(?!PUBLISH_).*|(HTTPS?|ALL|NO)_PROXY|HOME|XDG_(CONFIG|DATA)_(HOME|DIRS)|NETRC|SSL_.*|(LD_LIBRARY_)?PATH",
    re.IGNORECASE,
)
_PLACES = re.compile(
    r"(UV_)?((DEFAULT|EXTRA)[-_])?(INDEX([-_]URL)?|URL|FIND[-_]LINKS|(BUILD_)?CONSTRAINT|OVERRIDE)",
    re.IGNORECASE,
)


def uv_files() -> list[str]:
    """uv's configuration files, its credentials for indexes, and the local indexes that they name."""

    def named(variable: str, default: str = "") -> str:
        return os.environ.get(variable) or os.path.expanduser(default)

    folders = [
        named("XDG_CONFIG_HOME", "~/.config"),
        *named("XDG_CONFIG_DIRS", "/etc/xdg").split(":"),
        "/etc",
    ]
    configurations = [named("UV_CONFIG_FILE"), *(f"{folder}/uv/uv.toml" for folder in folders)]
    credentials = named("UV_CREDENTIALS_DIR", f"{named('XDG_DATA_HOME', '~/.local/share')}/uv/credentials")
    paths = [*configurations, credentials, named("NETRC", "~/.netrc"), named("SSL_CLIENT_CERT")]
    paths += _places(
        {
            name: [value, *re.split(r"[ ,=]", value)]
            for name, value in os.environ.items()
            if name.startswith("UV_")
        }
    )
    for file in configurations:
        with suppress(OSError, ValueError), open(file, "rb") as text:
            paths += (os.path.join(os.path.dirname(file), place) for place in _places(tomllib.load(text)))
    return [os.path.realpath(path) for path in paths if os.path.isabs(path) and os.path.exists(path)]


def _places(value: object, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _places(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _places(item, key)
    elif isinstance(value, str) and value and _PLACES.fullmatch(key):
        yield unquote(value.removeprefix("file://")) if value.startswith("file://") else value
