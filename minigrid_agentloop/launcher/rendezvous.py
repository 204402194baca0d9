"""The ranks of a run on one machine meet in a file. torch's usual meeting place is a port on every interface."""

import os

FOLDER = "MINIGRID_RENDEZVOUS_DIR"


def meet_in_a_file() -> None:
    """Ray calls this in each new worker. verl names each group of workers, and each group needs its own file."""
    group = os.environ.get("WG_PREFIX")
    if group:
        os.environ["DIST_INIT_METHOD"] = f"file://{os.environ[FOLDER]}/rendezvous-{group}"
