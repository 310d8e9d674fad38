"""The shipped unit's restrictions, imitated without systemd. The package lane has the real ones."""

import re

from harness import host, shell_spec

UNIT = host.SOURCE / "debian/bulkhead.service"


def setting(name):
    return re.search(rf"^{name}=(.*)", UNIT.read_text(), re.M)[1]


def test_sandboxes_start_under_the_units_capabilities_and_mounts(make_daemon):
    capabilities = setting("CapabilityBoundingSet").lower().replace("cap_", "+").replace(" ", ",")
    account = host.user()
    script = f"""
        mount -o remount,bind,ro / && mount -t tmpfs none /tmp && umask {setting("UMask")} &&
        exec setpriv --pdeathsig=KILL --bounding-set=-all,{capabilities} --clear-groups \
            --reuid={account.pw_uid} --regid={account.pw_gid} "$@"
    """
    wrapper = ["unshare", "--mount", "--ipc", "sh", "-c", script, "-"]
    daemon = make_daemon(root=True, wrapper=wrapper)
    instance = daemon.create(shell_spec())
    assert instance.sh("echo written >~/file; cat ~/file").stdout == "written\n"
