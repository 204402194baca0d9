"""Where processes listen, as the kernel lists it. Nothing is connected to."""

import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil


def listeners(processes):
    """The name of the process, the host and the port of each listening TCP socket and each bound UDP socket."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                if each.status == psutil.CONN_LISTEN or (each.type == socket.SOCK_DGRAM and not each.raddr):
                    found.add((process.name(), *each.laddr))
    return found


def is_loopback(host):
    return ip_address(host.removeprefix("::ffff:")).is_loopback


def beyond_loopback(found):
    return {(name, host, port) for name, host, port in found if not is_loopback(host)}


def listeners_of(run):
    """What the tests' fork server made for a run does not bear the run's mark, but descends from this process."""
    began = psutil.Process(run.process.pid).create_time()
    processes = set(run.processes())
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.create_time() >= began:
                processes.add(process)
    return listeners(processes)


def outer_interface():
    """The name of one that other machines could reach, if there is any."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and not is_loopback(each.address) for each in addresses):
            return name
    return None
