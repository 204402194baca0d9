"""What can go wrong with a server. Only `Unreachable` and `ServerFull` are worth another try."""

from minigrid_agentloop.errors import EpisodeError, MinigridError, RunError


class Unreachable(MinigridError):
    """No connection, a broken one, or no answer in time."""


class NothingListening(Unreachable):
    """Not even a proxy or a waking Space took the connection."""


class NotFound(Unreachable):
    """HTTP 404."""


class SpaceNotFound(NotFound):
    """Hugging Face answers 404 alike for a Space that does not exist and for one that we may not see."""

    def __init__(self, route: str, has_token: bool) -> None:
        private = "needs a Hugging Face token: put one in an environment variable, and that variable's name in "
        private += "minigrid.env.token_env"
        if has_token:
            private = "the token in the variable that minigrid.env.token_env names may not read it"
        super().__init__(
            f"{route} gave HTTP 404. Either minigrid.env.url is not the name of an OpenEnv Space, "
            f"or the Space is private and {private}"
        )


class ServerFull(MinigridError):
    """The server has no free session."""


class Refused(EpisodeError):
    """The server answered a request with an error."""

    def __init__(self, said: str) -> None:
        super().__init__(f"The server refused a request: {said}")
        self.said = said


class ServerDown(RunError):
    """The server stayed unreachable or full for longer than the settings allow."""


class Unauthorized(RunError):
    def __init__(self, server: object) -> None:
        super().__init__(
            f"{server} wants a bearer token and has not accepted ours. "
            "Put it in an environment variable, and that variable's name in minigrid.env.token_env."
        )
