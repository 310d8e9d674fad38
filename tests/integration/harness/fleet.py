"""A fleet on one machine: three hosts, Postgres and Nomad, each in a network namespace of its own.

    this process (.1) -- bridge -- Postgres (.2), Nomad's server (.3), hosts a, b and c (.11 to .13)

Each host has an account of its own, which runs its daemon and its Nomad client.
"""

import contextlib
import itertools
import json
import os
import pwd
import secrets
import signal
import subprocess
import tempfile
from pathlib import Path

from . import agentarea, cgroups, host
from .client import Api, McpClient
from .daemon import Daemon
from .process import SHOWN_BYTES, Process, bulkhead, run
from .wait import wait_for

NOMAD = host.CACHE / "nomad/bin/nomad"
BRIDGE = "fleet0"
OWN_ADDRESS = "10.77.0.1"
PORT, FLEET_PORT = 8000, 8001


def ip(*args):
    subprocess.run(["ip", *map(str, args)], check=True)


class Machine:
    """A network namespace on the bridge, and the account that runs everything in it."""

    def __init__(self, directory, number, user=host.USER):
        self.address = f"10.77.0.{number}"
        self.account = pwd.getpwnam(user)
        self.link = f"fleet{number}"
        self.directory = self.give(Path(tempfile.mkdtemp(prefix="m", dir=directory)))
        self.directory.chmod(0o755)
        self.namespace = directory / f"net{number}"
        self.namespace.touch()
        subprocess.run(["unshare", f"--net={self.namespace}", "true"], check=True)
        ip("link", "add", self.link, "master", BRIDGE, "up", "type", "veth",
           "peer", "name", "eth0", "netns", self.namespace)
        self.as_root("ip", "-batch", "-", input=(
            f"link set lo up\naddress add {self.address}/24 dev eth0\nlink set eth0 up\n"))
        self.wrapper = [
            "nsenter", f"--net={self.namespace}", "setpriv", "--pdeathsig=KILL", "--clear-groups",
            f"--reuid={self.account.pw_uid}", f"--regid={self.account.pw_gid}", "--",
        ]
        self.env = {"HOME": self.directory, "USER": user}

    def give(self, path):
        os.chown(path, self.account.pw_uid, self.account.pw_gid)
        return path

    def write(self, name, text):
        (self.directory / name).write_text(text)
        return self.give(self.directory / name)

    def as_root(self, *argv, input=None):
        argv = ["nsenter", f"--net={self.namespace}", *argv]
        subprocess.run(argv, input=input, text=True, check=True)

    def spawn(self, argv, env=None):
        env = {**self.env, **(env or {})}
        return Process([*self.wrapper, *argv], env, root=True, scoped=False)

    def cut_off(self, *others):
        """Drops all that passes between this machine and those, until it is called without them."""
        addresses = ", ".join(other.address for other in others)
        self.as_root("nft", "-f", "-", input="table ip cut\ndelete table ip cut\n" + (f"""
            table ip cut {{
                chain in {{ type filter hook input priority 0; ip saddr {{ {addresses} }} drop; }}
                chain out {{ type filter hook output priority 0; ip daddr {{ {addresses} }} drop; }}
            }}""" if others else ""))

    def relay(self, port):
        """Makes a server on this process's loopback appear on the machine's own."""
        Path(f"/proc/sys/net/ipv4/conf/{BRIDGE}/route_localnet").write_text("1")
        subprocess.run(["nft", "-f", "-"], text=True, check=True, input=f"""
            table ip relay {{ chain in {{ type nat hook prerouting priority -100;
                tcp dport {port} dnat to 127.0.0.1; }}; }}""")
        self.as_root("sysctl", "-qw", "net.ipv4.conf.eth0.route_localnet=1")
        self.as_root("nft", "-f", "-", input=f"""
            table ip relay {{
                chain out {{ type nat hook output priority -100;
                    ip daddr 127.0.0.1 tcp dport {port} dnat to {OWN_ADDRESS}; }}
                chain source {{ type nat hook postrouting priority 100; oif eth0 masquerade; }}
            }}""")

    def close(self):
        ip("link", "delete", self.link)
        subprocess.run(["umount", self.namespace], check=True)


class Database(agentarea.Postgres):
    def __init__(self, machine, durable):
        super().__init__()
        self.machine = machine
        self.options = [] if durable else ["-F"]
        self.url = self.url.replace("127.0.0.1", machine.address)
        with open(self.data / "pg_hba.conf", "a") as rules:
            rules.write("host all all 10.77.0.0/24 scram-sha-256\n")

    def start(self):
        if not (self.process and self.process.running()):
            argv = [self.bin / "postgres", *self.options, "-D", self.data, "-k", self.directory]
            self.process = self.machine.spawn([*argv, "-h", self.machine.address, "-p", self.port])
            self.process.wait_output("ready to accept connections")
        return self

    def kill(self):
        kill(self.process)
        (self.data / "postmaster.pid").unlink()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def dump(self):
        argv = [self.bin / "pg_dump", "-h", self.directory, "-p", self.port, "-U", "postgres"]
        return run(argv).stdout

    def value(self, query):
        argv = [self.bin / "psql", "-XAt", "-h", self.directory, "-p", self.port, "-U", "postgres"]
        return run([*argv, "-c", query]).stdout.strip()


def kill(process):
    """Ends a program and all that it has started in one instant, as a power cut does."""
    if not process.final:
        (process.cgroup.parent / "cgroup.kill").write_text("1")
        process.wait()
        process.close()


class Agent:
    """A Nomad server or client. It dials nothing but the others."""

    def __init__(self, machine, name, role):
        self.machine = machine
        self.process = None
        self.config = machine.write("nomad.json", json.dumps({
            "name": name,
            "data_dir": str(machine.directory / "nomad"),
            "bind_addr": machine.address,
            "advertise": dict.fromkeys(("http", "rpc", "serf"), machine.address),
            "log_level": "warn",
            "disable_update_check": True,
            "acl": {"enabled": True},
            "consul": {"auto_advertise": False, "server_auto_join": False,
                       "client_auto_join": False},
            **role,
        }))

    def start(self):
        if not (self.process and self.process.running()):
            self.process = self.machine.spawn([NOMAD, "agent", "-config", self.config])

    def kill(self):
        if self.process:
            kill(self.process)
            print(self.process.stdout()[-SHOWN_BYTES:])


SERVER_ROLE = {"server": {
    "enabled": True, "bootstrap_expect": 1, "num_schedulers": 1,
    "min_heartbeat_ttl": "2s", "heartbeat_grace": "2s", "failover_heartbeat_ttl": "15s",
    "default_scheduler_config": {"scheduler_algorithm": "spread"},
}}


def client_role(server, socket):
    return {
        "client": {
            "enabled": True, "servers": [server.address], "network_interface": "eth0",
            "cpu_total_compute": 2000, "memory_total_mb": 4096,
            "gc_disk_usage_threshold": 100, "gc_inode_usage_threshold": 100,
            "meta": {"socket": str(socket)},
            "options": {
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
                "driver.allowlist": "raw_exec",
            },
        },
        "plugin": {"raw_exec": {"config": {"enabled": True}}},
    }


class Host(Daemon):
    """One daemon of the fleet. It runs alone until join()."""

    def __init__(self, fleet, name, number, **settings):
        self.fleet = fleet
        self.name = name
        self.machine = machine = Machine(fleet.directory, 10 + number, f"{host.USER}-{number}")
        super().__init__(root=True, wrapper=machine.wrapper, cgroup=self.delegated_cgroup, **{
            **machine.env,
            "SERVER_HOST": machine.address,
            "SERVER_PORT": PORT,
            "BULKHEAD_ADMIN_TOKEN": fleet.token,
            "WARM_POOL_SIZE": 0,
            **settings,
        })
        machine.give(self.directory)
        self.url = f"http://{machine.address}:{PORT}"
        self.api = Api(PORT, fleet.token, machine.address)
        self.agent = Agent(machine, name, client_role(fleet.nomad_machine, self.socket))

    def __repr__(self):
        return f"host {self.name}"

    def delegated_cgroup(self):
        group = cgroups.Cgroup()
        for name in (".", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads"):
            self.machine.give(group.path / name)
        return group

    def join(self):
        """Takes effect at its next start."""
        identity = (self.fleet.keys / f"host-{self.name}.pem").read_text()
        self.env.update(
            BULKHEAD_FLEET_DATABASE_URL=self.fleet.database.url,
            BULKHEAD_FLEET_ADDRESS=f"{self.machine.address}:{FLEET_PORT}",
            BULKHEAD_FLEET_IDENTITY=self.machine.write("identity.pem", identity),
        )
        return self

    def cli(self, *args, **options):
        return super().cli(*args, root=True, **options)

    def hold(self, cell, job="bulkhead", wait=True):
        """Runs a cell's task by hand, in place of Nomad. Returns its Process."""
        key = self.machine.write(cell, (self.fleet.keys / f"cell-{cell}.nv.json").read_text())
        task = self.machine.spawn([host.BULKHEAD, "fleet", "hold", cell, "--key-file", key],
                                  {"BULKHEAD_SOCKET": self.socket, "NOMAD_JOB_ID": job})
        self.fleet.tasks.append((self, task))
        if wait:
            task.wait_output("Holding cell")
        return task

    def power_off(self):
        """Everything on it ends, and its address says nothing."""
        ip("link", "set", self.machine.link, "down")
        kill(self.process)
        self.agent.kill()
        for owner, task in self.fleet.tasks:
            if owner is self:
                kill(task)

    def power_on(self):
        ip("link", "set", self.machine.link, "up")
        self.start()
        if self.fleet.nomad_token:
            self.agent.start()

    def connect(self, instance_id, token=None, **options):
        api = self.api.with_token(token) if token else self.api
        return McpClient(api, f"/mcp/{instance_id}/mcp", **options)


class Fleet:
    """Upper-case options are settings of every host. Nothing runs yet but Postgres."""

    def __init__(self, cells=("c1", "c2", "c3"), durable=False, **settings):
        self.cells = cells
        self.token = secrets.token_hex(24)
        self.nomad_token = None
        self.tasks = []
        self.directory = Path(tempfile.mkdtemp(prefix="f", dir=host.TMP))
        self.directory.chmod(0o755)
        self.keys = host.give(Path(tempfile.mkdtemp(dir=self.directory)))
        ip("link", "add", BRIDGE, "up", "type", "bridge")
        subprocess.run(["sysctl", "-eqw", "net.bridge.bridge-nf-call-iptables=0"], check=True)
        ip("address", "add", f"{OWN_ADDRESS}/24", "dev", BRIDGE)
        self.nomad_machine = Machine(self.directory, 3)
        self.server = Agent(self.nomad_machine, "server", SERVER_ROLE)
        self.database = Database(Machine(self.directory, 2), durable).start()
        self.hosts = self.a, self.b, self.c = [
            Host(self, name, number, **settings) for number, name in enumerate("abc", 1)]
        self.init("--host", "a,b,c", "--cell", ",".join(cells))

    def init(self, *args, directory=None, **options):
        return bulkhead("fleet", "init", directory or self.keys, *args,
                        env={"BULKHEAD_FLEET_DATABASE_URL": self.database.url}, **options)

    def start(self):
        for member in self.hosts:
            member.join().spawn()
        for member in self.hosts:
            member.wait_ready()
        return self

    def hold_by_hand(self):
        for member, cell in zip(itertools.cycle(self.hosts), self.cells):
            member.hold(cell)
        return self

    def ignore_silence(self):
        """For tests that lose no host: one that is held up for 3 s does not count as lost."""
        self.database.sql("""
            CREATE FUNCTION vouch() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN new.seen_at := now() + interval '1 hour'; RETURN new; END $$;
            CREATE TRIGGER vouch BEFORE INSERT OR UPDATE ON bulkhead.hosts FOR EACH ROW
            EXECUTE FUNCTION vouch();
            UPDATE bulkhead.hosts SET seen_at = now();""")
        return self

    def nomad_env(self):
        return {"NOMAD_ADDR": f"http://{self.nomad_machine.address}:4646",
                "NOMAD_TOKEN": self.nomad_token}

    def nomad(self, *args, **options):
        return run([NOMAD, *args], env=self.nomad_env(), **options)

    def ask_nomad(self, path):
        api = Api(4646, self.nomad_token, self.nomad_machine.address)
        return api.get(f"/v1/{path}", expect=200).json

    def start_nomad(self):
        """Starts the agents, and runs the job as the manual does."""
        self.server.start()
        booted = self.server.process.wait_until(
            lambda: self.nomad("acl", "bootstrap", "-json", check=False).stdout, "Nomad's server")
        self.nomad_token = json.loads(booted)["SecretID"]
        for cell in self.cells:  # this works once it has keys, which a client needs too
            variable = f"@{self.keys}/cell-{cell}.nv.json"
            wait_for(lambda: self.nomad("var", "put", variable, check=False).returncode == 0, cell)
        for member in self.hosts:
            member.agent.start()
        wait_for(lambda: [node["Status"] for node in self.ask_nomad("nodes")] == ["ready"] * 3,
                 "Nomad's clients")
        job = self.a.cli("fleet", "job", "--socket", "${meta.socket}").stdout
        self.nomad("job", "run", "-detach", "-", input=job)
        return self.settle()

    def node_id(self, member):
        return next(node["ID"] for node in self.ask_nomad("nodes") if node["Name"] == member.name)

    def named(self, name):
        return next(member for member in self.hosts if member.name == name)

    def any_running(self):
        return next(member for member in self.hosts if member.process.running())

    def status(self, through=None):
        return (through or self.any_running()).api.get("/fleet", expect=200).json

    def placement(self, workspace, through=None):
        return next(row for row in self.status(through)["workspaces"] if row["id"] == workspace)

    def owner(self, workspace, through=None):
        return self.named(self.placement(workspace, through)["host"])

    def others(self, member):
        return [other for other in self.hosts if other is not member]

    def settle(self, **options):
        """Waits until every cell has a task, and no workspace waits."""
        def settled():
            reply = self.any_running().api.get("/fleet")
            return reply.status == 200 and (
                all(cell["state"] == "held" for cell in reply.json["cells"])
                and not any("waits" in row for row in reply.json["workspaces"]))

        wait_for(settled, "the fleet to settle", **options)
        return self

    def put(self, workspace, member):
        """Moves a workspace to a cell of that host."""
        cell = next(cell for cell in self.status()["cells"] if cell.get("host") == member.name)
        member.cli("fleet", "move", workspace, cell["name"])

    def close(self):
        with contextlib.ExitStack() as stack:
            stack.callback(subprocess.run, ["rm", "-rf", "--one-file-system", self.directory])
            stack.callback(ip, "link", "delete", BRIDGE)
            stack.callback(subprocess.run, ["nft", "table ip relay; delete table ip relay"])
            for machine in (self.nomad_machine, self.database.machine):
                stack.callback(machine.close)
            stack.callback(self.database.close)
            stack.callback(self.server.kill)
            for member in self.hosts:
                stack.callback(member.machine.close)
                stack.callback(member.close)
                stack.callback(member.agent.kill)
                member.machine.cut_off()
            for _, task in self.tasks:
                task.send_signal(signal.SIGKILL)
                stack.callback(task.close)
