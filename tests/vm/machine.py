"""A QEMU guest with the distribution's kernel, one ext4 disk, and no network device.

Run as a program, it fetches that kernel.
"""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

KERNEL = Path("/var/tmp/bulkhead-test/kernel")
# On a busy host the kernel would take the emulated timer for a broken one, and panic.
KERNEL_ARGUMENTS = "console=ttyS0 loglevel=2 panic=-1 mitigations=off no_timer_check"
BOOT_MODULES = ("virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "9pnet_virtio", "9p")
MODULE_FOLDERS = ("arch", "crypto", "lib", "fs", "net", "drivers/block", "drivers/virtio")
MODULE_FILES = ("drivers/net/veth", "drivers/net/dummy", "drivers/net/tun")
DECOMPRESSORS = {".ko": "cat", ".xz": "xzcat", ".zst": "zstdcat"}

INITRAMFS_INIT = """#!/busybox sh
/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /busybox insmod "$module"; done
until [ -b /dev/vda ]; do /busybox usleep 10000; done
/busybox mount -t ext4 /dev/vda /root
exec /busybox switch_root /root /sbin/init
"""


def output(*argv, **options):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def kernel_packages():
    """The generic kernel: Debian's cloud kernel has no 9p. Ubuntu packages the modules apart."""
    depends = output("apt-cache", "depends", "linux-image-amd64", "linux-image-generic")
    version = re.search(r"linux-image-(\d\S+)", depends)[1]
    known = output("apt-cache", "pkgnames", "linux-").split()
    names = (f"linux-{part}-{version}" for part in ("image", "binary", "modules"))
    return version, [name for name in names if name in known]


def unpack(package, target):
    """Unpacks the kernel and the modules that we may need, a tenth of the whole."""
    wanted = "|".join((*MODULE_FOLDERS, *MODULE_FILES))
    everything = package.with_suffix("")
    output("dpkg-deb", "-x", package, everything)
    for path in everything.rglob("*"):
        name = path.relative_to(everything).as_posix().removeprefix("usr/")
        if name.startswith("boot/vmlinuz"):
            path.rename(target / "vmlinuz")
        elif re.match(rf"lib/modules/[^/]+/(modules\.|kernel/({wanted}))", name) and path.is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(target / name)


def make_initramfs(kernel, version, tree):
    for folder in ("dev", "root", "modules"):
        (tree / folder).mkdir(parents=True)
    shutil.copy("/bin/busybox", tree)
    (tree / "init").write_text(INITRAMFS_INIT)
    (tree / "init").chmod(0o755)

    plan = output("modprobe", "-d", kernel, "-S", version, "--show-depends", "-a", *BOOT_MODULES)
    modules = dict.fromkeys(map(Path, re.findall(r"^insmod (\S+)", plan, re.M)))
    for number, module in enumerate(modules):
        with open(tree / f"modules/{number:02}.ko", "wb") as file:
            subprocess.run([DECOMPRESSORS[module.suffix], module], stdout=file, check=True)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    output("cpio", "-o", "--quiet", "-H", "newc", "-O", kernel / "initramfs", input=names, cwd=tree)


def prepare_kernel():
    """Downloads the kernel once, without installing it on the host."""
    if KERNEL.is_dir():
        return
    version, packages = kernel_packages()
    with tempfile.TemporaryDirectory(dir=KERNEL.parent) as name:
        work = Path(name)
        kernel = work / "kernel"
        kernel.mkdir()
        output("apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", *packages, cwd=work)
        for package in work.glob("*.deb"):
            unpack(package, kernel)
        output("depmod", "-b", kernel, version)
        make_initramfs(kernel, version, work / "initramfs")
        kernel.rename(KERNEL)


def make_disk(tree, disk, size="6G"):
    output("mke2fs", "-q", "-t", "ext4", "-E", "lazy_journal_init=1", "-d", tree, disk, size)


def accelerator():
    # Some hosts have a /dev/kvm on which a guest hangs; those show neither flag.
    if Path("/dev/kvm").exists() and re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()):
        return ["-accel", "kvm", "-cpu", "host"]
    return ["-accel", "tcg,thread=multi", "-cpu", "max"]


def command(disk, shares=None, kernel_arguments=""):
    """The QEMU command line. The console is its stdio; `shares` maps 9p tags to directories."""
    argv = [
        "setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", *accelerator(),
        "-smp", "2", "-m", "3G", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot",
        "-serial", "stdio", "-kernel", KERNEL / "vmlinuz", "-initrd", KERNEL / "initramfs",
        "-append", f"{KERNEL_ARGUMENTS} {kernel_arguments}",
        "-drive", f"file={disk},format=raw,if=virtio,cache=unsafe",
    ]
    for tag, path in (shares or {}).items():
        options = "security_model=none,readonly=on,multidevs=remap"
        argv += ["-virtfs", f"local,path={str(path).replace(',', ',,')},mount_tag={tag},{options}"]
    return argv


if __name__ == "__main__":
    prepare_kernel()
