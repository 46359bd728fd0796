"""Compose's services as processes, each in a network namespace of its own, with no container engine."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.deploy.compose import ROOT
from tests.support.processes import BIN

CLONE_NEWNET = 0x40000000


def _run(*command, **options):
    subprocess.run(command, check=True, capture_output=True, text=True, **options)


class Host:
    def __init__(self, network, name, service, number):
        self.name = name
        self.namespace = f"draftwire-{os.getpid()}-{number}"
        self.ip = f"192.0.2.{number}"
        self.log = network.folder / f"{name}-{number}.log"
        self.process = None
        self._service = service
        self._hosts_file = network.folder / "hosts"

    def ip_command(self, *arguments):
        _run("ip", "-n", self.namespace, *arguments)

    def start(self):
        with self.log.open("w") as log:
            self.process = self._spawn(self._service["command"], log)

    def is_healthy(self):
        """By the service's own health check."""
        assert self.process.poll() is None, self.log.read_text()
        kind, *command = self._service["healthcheck"]["test"]
        assert kind == "CMD"
        return self._spawn(command, subprocess.DEVNULL).wait() == 0

    def cut_off(self):
        """Packets vanish, so unlike after a crash, no peer is told."""
        rules = "".join(
            f'chain {hook} {{ type filter hook {hook} priority 0; {side} "eth0" drop; }}\n'
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        _run("ip", "netns", "exec", self.namespace, "nft", "-f", "-", input=f"table inet cut {{\n{rules}}}\n")

    def reconnect(self):
        _run("ip", "netns", "exec", self.namespace, "nft", "delete", "table", "inet", "cut")

    def threads(self):
        """An executor whose sockets are on this host."""

        def enter():
            with Path("/run/netns", self.namespace).open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0

        return ThreadPoolExecutor(initializer=enter)

    def _spawn(self, command, output):
        environment = {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
        environment |= self._service["environment"]
        for volume in self._service.get("volumes", []):
            if volume["type"] == "bind":
                inside, outside = volume["target"] + "/", volume["source"] + "/"
                environment = {name: value.replace(inside, outside) for name, value in environment.items()}
        # `ip netns exec` gives the process mounts of its own, so this hosts file is seen by it alone.
        with_names = "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self._hosts_file
        return subprocess.Popen(
            ["ip", "netns", "exec", self.namespace, *with_names, *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


class Network:
    """The bridge is in the first host's namespace, and there is no route out."""

    def __init__(self, folder):
        if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("nft")):
            pytest.skip("network namespaces need root, iproute2 and nftables")
        self.folder = folder
        self.hosts = []

    def up(self, config, names):
        for number, name in enumerate(names, 1):
            self._add(Host(self, name, config["services"][name], number), f"port{number}")
        records = "".join(f"{host.ip} {host.name}\n" for host in self.hosts)
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{records}")
        for host in self.hosts:
            host.start()
        return self.hosts

    def close(self):
        for host in self.hosts:
            if host.process:
                host.process.kill()
                host.process.wait()
            _run("ip", "netns", "delete", host.namespace)

    def _add(self, host, port):
        try:
            _run("ip", "netns", "add", host.namespace)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a network namespace: {error.stderr}")
        self.hosts.append(host)
        if host is (first := self.hosts[0]):
            host.ip_command("link", "add", "eth0", "type", "bridge")
        else:
            first.ip_command("link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", host.namespace)
            first.ip_command("link", "set", port, "master", "eth0", "up")
        host.ip_command("address", "add", f"{host.ip}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            host.ip_command("link", "set", link, "up")
