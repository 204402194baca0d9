"""Where a server is, from any way that people write it, and the token that it wants."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx

from minigrid_agentloop.errors import ConfigError

_SECURE = {"http": False, "ws": False, "https": True, "wss": True}
_ROUTE = re.compile(r"/(ws|web|docs|health|schema)$")
_SPACE_PAGE = re.compile(r"/spaces/([^/]+)/([^/]+)")
_LONGEST_LABEL = 63  # in DNS


@dataclass(frozen=True)
class Address:
    secure: bool
    host: str
    port: int | None
    prefix: str
    token: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.url("http", "")

    def url(self, protocol: str, route: str) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{protocol}{'s' * self.secure}://{host}{f':{self.port}' if self.port else ''}{self.prefix}{route}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    @property
    def http_options(self) -> dict[str, Any]:
        """For httpx. Loopback takes no proxy from the environment, but it does take SSL_CERT_FILE."""
        return {"trust_env": not self.is_loopback, "verify": httpx.create_ssl_context() if self.secure else True}

    @property
    def is_space(self) -> bool:
        return self.host.endswith(".hf.space")

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost" or self.host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified


def parse_address(url: str, token: str | None = None, key: str = "minigrid.env.url") -> Address:
    """No message quotes the URL, which may hold a secret."""
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        host = parts.hostname
        port = parts.port
    except ValueError:
        host = None
    if not host or re.search(r"\s", url) or (parts.scheme and parts.scheme not in _SECURE):
        raise ConfigError(f"{key} is not an http, https, ws or wss address. Write it as http://host:port.")
    if "@" in parts.netloc or parts.query:
        raise ConfigError(
            f"{key} holds a login or a query, and the config is logged. "
            "Put a secret in an environment variable, and its name in minigrid.env.token_env or eval.api_key_env."
        )
    if host.removeprefix("www.") in ("huggingface.co", "hf.co"):
        if not (space := _SPACE_PAGE.match(parts.path)):
            raise ConfigError(f"{key} is not a Space. Write https://huggingface.co/spaces/OWNER/NAME.")
        label = re.sub(r"[^a-z0-9]+", "-", "-".join(space.groups()).lower())
        if len(label) > _LONGEST_LABEL:  # a guess could send the token to somebody else's Space
            raise ConfigError(
                f"{key} names a Space whose host cannot be derived: Hugging Face shortens an OWNER-NAME of over "
                f"{_LONGEST_LABEL} characters. Give its direct https://....hf.space address, from 'Embed this Space'."
            )
        return Address(True, f"{label}.hf.space", None, "", token)
    secure = _SECURE[parts.scheme] if parts.scheme else port == 443 or host.endswith(".hf.space")
    return Address(secure, host, port, _ROUTE.sub("", parts.path.rstrip("/")), token)


def read_token(variable: str | None, key: str = "minigrid.env.token_env", required: bool = True) -> str | None:
    """No message quotes the variable's name, in case the token itself was given in its place."""
    if variable is None:
        return None
    token = os.environ.get(variable, "").strip()
    if not token and not required and re.fullmatch(r"[A-Z][A-Z0-9_]*", variable):
        return None
    if not token:
        raise ConfigError(f"The environment variable that {key} names is not set. Give its name there, not its value.")
    if not re.fullmatch(r"[!-~]+", token):
        raise ConfigError(f"The token in the variable that {key} names may hold only printable ASCII without spaces.")
    return token
