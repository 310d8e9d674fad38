"""What a server sees of its image's layers, and what a hostile layer cannot do."""

import gzip
import io
import os
import random
import stat
import subprocess
import tarfile

import pytest

from harness import give, oci
from harness.images import LONG, image_spec, load, refused_import, shell, start, store, try_import
from harness.oci import Image, Layer, directory, fifo, file, hardlink, opaque, runnable, symlink
from harness.oci import whiteout

SEEDS = int(os.environ.get("BULKHEAD_TEST_SEEDS", 40 if LONG else 3))
ADDED_BY_SANDBOX = {"dev", "etc", "home", "proc", "rig", "root", "run", "sys", "tmp", "var"}
LONG_NAME = "n" * 200

STACKS = {
    "whiteouts": [
        [directory("d"), file("d/a"), file("d/b"), file("e/sub/c"), symlink("l", "d"),
         file("f", "old")],
        [whiteout("d/a"), whiteout("e"), whiteout("l"), whiteout("never"), whiteout("no/where")],
        [directory("alone"), whiteout("alone/never"), file("e/again"), whiteout("f"), file("f")],
    ],
    "whiteout after its own layer's entry": [
        [file("d/old"), file("f", "old")],
        [directory("d"), file("d/new"), whiteout("d"), file("f", "new"), whiteout("f")],
    ],
    "whiteout, then a directory": [[file("d/old")], [whiteout("d"), directory("d"), file("d/new")]],
    "removals inside a directory, then of it": [
        [file(f"{name}/s/{leaf}", name) for name in "abcdefg" for leaf in "xy"],
        [whiteout("a/s/x"), whiteout("a"), whiteout("b/s/x"), opaque("b"), opaque("c/s"),
         whiteout("c"), hardlink("h", "d/s/x"), whiteout("d"),
         whiteout("e/s/x"), directory("e/s"), whiteout("e"),
         whiteout("f/s/x"), file("f/new"), whiteout("f"),
         whiteout("g/s/x"), whiteout("g"), file("g/s/again")],
    ],
    "opaque first": [[file("d/old"), file("d/s/old")], [opaque("d"), file("d/s/new")]],
    "opaque last": [
        [file("d/old"), file("d/s/old")],
        [file("d/new"), directory("d/s"), whiteout("d/s/old"), opaque("d")],
    ],
    "opaque root": [[file("old")], [file("new"), opaque(".")], [file("newer")]],
    "changes of type": [
        [file("a"), file("b/x"), symlink("c", "b"), file("d/x"), fifo("p")],
        [directory("a"), file("b", "now"), directory("c"), symlink("d", "/a"), file("p")],
        [directory("b"), file("twice", "1"), file("twice", "2"), file("g/x"), file("g")],
    ],
    "no directory entries": [[file("bin/a", "a"), hardlink("x/y/b", "bin/a")]],
    "parents keep their modes": [
        [directory("private", 0o700), directory("shared", 0o1777)],
        [file("private/f"), file("shared/deep/f")],
    ],
    "through links": [
        [directory("usr/lib"), symlink("lib", "usr/lib"), symlink("up", "../../usr"),
         symlink("dangling", "/made/up"), file("usr/lib/old")],
        [file("lib/new"), file("up/lib/more"), file("dangling/f"), whiteout("lib/old")],
    ],
    "hard links across layers": [
        [file("a", "lower", 0o755), symlink("s", "a")],
        [hardlink("d/b", "a"), hardlink("t", "s")],
        [file("a", "upper")],
    ],
    "hard links whose targets are then removed": [
        [file("a", "1"), file("d/b", "2"), file("d/c", "3")],
        [hardlink("x", "a"), hardlink("y", "d/b"), hardlink("z", "d/c"), file("d/c", "4"),
         whiteout("a"), opaque("d")],
    ],
    "names": [[
        file("./dot"), file("/absolute"), file("../../climbing"), file("a//b/./c/../d"),
        file(f"{LONG_NAME}/{LONG_NAME}/{LONG_NAME}"), symlink("long", f"{LONG_NAME}/{LONG_NAME}"),
        file("caf\u00e9"),
        file("cafe\u0301", "decomposed"), file("latin\udce9"), file("a/sp ace\nline"),
    ]],
    "modes": [[
        directory("closed", 0o500), file("closed/none", "x", 0), file("setuid", "", 0o6755),
        file("others", "", 0o001), file("owned", "", 0o600, uid=1000, gid=1000),
    ]],
    "repeated and empty layers": [[file("a")], [whiteout("a")], [], [file("a")], []],
}


def expected_mode(mode, is_directory):
    """The differences that docs/images.md lists."""
    owner = 0o700 if is_directory else mode & 0o700 | 0o400 | (0o100 if mode & 0o111 else 0)
    return owner | owner >> 3 | mode & 0o007 | (mode & stat.S_ISVTX if is_directory else 0)


def read_tree(archive, adjust=lambda mode, is_directory: mode):
    tree = {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            name = os.path.normpath(member.name)
            if name == "." or name.split("/")[0] in ADDED_BY_SANDBOX:
                continue
            if member.islnk():
                member = tar.getmember(member.linkname)
            tree[name] = (
                member.type,
                None if member.issym() else oct(adjust(member.mode, member.isdir())),
                None if member.isdir() else member.mtime,
                tar.extractfile(member).read() if member.isreg() else member.linkname,
            )
    return tree


def assert_equals_umoci(daemon, scratch, stack):
    image = runnable(*(Layer(*entries) for entries in stack))
    layout = oci.write_layout(scratch / "layout", latest=image)
    subprocess.run(["umoci", "unpack", "--image", layout, scratch / "bundle"], check=True)
    theirs = subprocess.run([
        "tar", "c", "--hard-dereference", "--exclude=./rig", "-C", scratch / "bundle/rootfs", ".",
    ], check=True, capture_output=True).stdout

    instance = start(daemon, image)
    ours = shell(instance, f"""
        for name in $(ls -A /); do
            case $name in {"|".join(ADDED_BY_SANDBOX)}) ;; *) set -- "$@" "$name" ;; esac
        done
        tar c -C / rig/sh "$@"
    """, text=False)
    instance.delete()
    assert read_tree(ours) == read_tree(theirs, expected_mode)


@pytest.mark.parametrize("name", STACKS)
def test_tree_equals_umoci(module_daemon, scratch, name):
    assert_equals_umoci(module_daemon, scratch, STACKS[name])


class RandomStack:
    """Makes layers that are valid, by keeping track of what each path is."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kinds = {}

    def paths(self, kind):
        return [path for path, found in self.kinds.items() if found == kind]

    def clear(self, path, itself=True):
        self.kinds = {
            other: kind for other, kind in self.kinds.items()
            if not (other.startswith(path + "/") or itself and other == path)
        }

    def removals(self):
        for _ in range(self.random.randrange(4) if self.kinds else 0):
            path = self.random.choice(list(self.kinds) or ["a"])
            hide_children = self.kinds.get(path) == "directory" and self.random.random() < 0.5
            self.clear(path, itself=not hide_children)
            yield opaque(path) if hide_children else whiteout(path)

    def addition(self):
        choose = self.random.choice
        parent = choose(["", *self.paths("directory")])
        written = choose([parent, *self.paths(f"link to {parent}")])
        name = choose("abcd")
        if f"{parent}/{name}".lstrip("/") not in self.kinds and self.random.random() < 0.3:
            self.kinds[f"{parent}/{name}".lstrip("/")] = "directory"
            name += "/" + choose("abcd")
        path, written = f"{parent}/{name}".lstrip("/"), f"{written}/{name}"

        kind = choose(["directory", "directory", "file", "file", "symlink", "hardlink"])
        if kind != "directory" or self.kinds.get(path) != "directory":
            self.clear(path)
        if kind == "symlink":
            target = choose([*self.paths("directory"), "nowhere"])
            self.kinds[path] = f"link to {target}"
            return symlink(written, choose(["/", "../" * path.count("/")]) + target)
        targets = self.paths("file")
        self.kinds[path] = "directory" if kind == "directory" else "file"
        if kind == "directory":
            return directory(written, choose([0o755, 0o700, 0o555, 0o1777]))
        if kind == "hardlink" and targets:
            return hardlink(written, choose(targets))
        return file(written, self.random.randbytes(choose([0, 1, 512, 70_000])),
                    choose([0o644, 0o755, 0o400]), mtime=self.random.randrange(2**31))

    def layer(self):
        return [*self.removals(), *(self.addition() for _ in range(self.random.randrange(25)))]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_tree_equals_umoci(module_daemon, scratch, seed):
    stack = RandomStack(seed)
    assert_equals_umoci(module_daemon, scratch, [stack.layer() for _ in range(6)])


def test_hard_links_are_one_inode_and_directories_keep_their_times(module_daemon):
    instance = start(module_daemon, runnable(
        Layer(directory("bin", mtime=1234), file("bin/a"), hardlink("x/y/b", "bin/a"), file("c")),
        Layer(hardlink("bin/d", "c")),
    ))
    a, b, c, d = shell(instance, "stat -c %i:%h /bin/a /x/y/b /c /bin/d").split()
    assert a == b and c == d and a != c and a.endswith(":2")
    assert shell(instance, "stat -c %Y /bin") == "1234\n"


def test_every_compression_and_tar_dialect(module_daemon, scratch):
    members = oci.make_tar([file("members", "x" * 9000)])
    frames = oci.make_tar([file("frames", "y" * 9000)])
    skippable = b"\x50\x2a\x4d\x18\x02\x00\x00\x00hi"
    with open(scratch / "sparse", "wb") as sparse:
        sparse.seek(1 << 20)
        sparse.write(b"data")
        sparse.truncate(3 << 20)
    mislabelled = Layer(file("mistyped", "z"), compression="zstd")
    mislabelled.descriptor["mediaType"] = "application/vnd.oci.image.layer.v1.tar+gzip"

    instance = start(module_daemon, runnable(
        Layer(file("plain", "p"), compression=None),
        Layer(tar=members, blob=gzip.compress(members[:700]) + gzip.compress(members[700:])),
        Layer(tar=frames, compression="zstd", blob=skippable + oci.compress(frames[:700], "zstd")
              + oci.compress(frames[700:], "zstd") + skippable),
        Layer(tar=oci.make_tar([file(f"{LONG_NAME}/gnu", "gg")], tarfile.GNU_FORMAT)),
        Layer(tar=oci.make_tar([file("unended", "uuu")])[:515]),
        Layer(tar=subprocess.check_output(["tar", "cS", "-C", scratch, "sparse"])),
        Layer(tar=b""),
        mislabelled,
    ))
    sizes = shell(instance, "stat -c %s plain members frames n*/gnu unended sparse mistyped")
    assert sizes.split() == ["1", "9000", "9000", "2", "3", str(3 << 20), "1"]
    assert shell(instance, "cat sparse", text=False) == (scratch / "sparse").read_bytes()


def test_127_layers_run_and_128_are_refused(module_daemon):
    layers = [Layer(file(f"layer/{i}"), file("top", str(i))) for i in range(127)]
    instance = start(module_daemon, runnable(*layers[:126]))
    assert len(shell(instance, "ls /layer").split()) == 126
    assert shell(instance, "cat /top") == "125"
    assert "128 layers, and the limit is 127" in refused_import(module_daemon, runnable(*layers))


@pytest.fixture
def canary(scratch):
    """A file that the daemon's account could change, in a directory that it could add to."""
    path = give(scratch) / "canary"
    path.write_text("alive")
    give(path).chmod(0o640)
    before = path.stat()
    yield path
    after = path.stat()
    assert os.listdir(scratch) == ["canary"] and path.read_text() == "alive"
    assert (after.st_mode, after.st_nlink, after.st_ctime_ns) == (
        before.st_mode, 1, before.st_ctime_ns)


def test_names_and_links_stay_inside_the_image(module_daemon, canary):
    climb, outside = "../" * 20, canary.parent
    instance = start(module_daemon, runnable(
        Layer(
            file(f"{climb}{outside}/climbed"), file(f"{outside}/absolute"),
            symlink("out", outside), file("out/same-layer"),
            symlink("up", f"{climb}{outside}"), directory("up/made", 0o777),
            symlink("leaf", canary), file("leaf", "replaced", 0o777),
            symlink("leaf-dir", outside), directory("leaf-dir", 0o777),
            symlink("dated", canary, mtime=1), symlink("linked", canary),
            hardlink("link-to-link", "linked", 0o777),
        ),
        Layer(file("out/next-layer"), whiteout("out/canary"), file("up/canary", "inner")),
        Layer(whiteout("linked"), symlink("gone", outside), opaque("gone/made")),
    ))
    assert shell(instance, f"ls {outside}").split() == [
        "absolute", "canary", "climbed", "made", "next-layer", "same-layer"]
    assert shell(instance, f"cat /leaf {canary}") == "replacedinner"


def test_hard_links_cannot_reach_outside(module_daemon, canary):
    for stack in (
        [[hardlink("h", canary)]],
        [[hardlink("h", "../" * 20 + str(canary))]],
        [[symlink("out", canary.parent), hardlink("h", "out/canary", 0o777)]],
        [[symlink("out", canary.parent)], [hardlink("h", "out/canary")]],
        [[directory("d"), hardlink("h", "d")]],
        [[file("f")], [whiteout("f"), hardlink("h", "f")]],
    ):
        image = Image(*(Layer(*entries) for entries in stack))
        assert "target is not a file in the image" in refused_import(module_daemon, image)
    load(module_daemon, Image(Layer(file(str(canary)), hardlink("h", canary))))


def test_root_must_be_a_directory(module_daemon, canary):
    for root in (symlink(".", canary.parent), symlink("a/..", canary.parent), file(".")):
        image = Image(Layer(root, file("canary", "dead")))
        assert "root must be a directory" in refused_import(module_daemon, image)
    load(module_daemon, Image(Layer(directory("./"), file("canary"))))


@pytest.mark.parametrize("entries, message", [
    ([file("d/.wh.")], "whiteout names no file"),
    ([file("d/.wh..")], "whiteout names no file"),
    ([file("d/.wh...")], "whiteout names no file"),
    ([file("f"), file("f/below")], "/f is not a directory"),
    ([symlink("loop", "loop"), file("loop/f")], "Too many levels of symbolic links"),
    ([file("n" * 256)], "File name too long"),
])
def test_impossible_entries_are_refused(module_daemon, entries, message):
    assert message in refused_import(module_daemon, Image(Layer(directory("d"), *entries)))


def test_devices_privileges_and_attributes_are_dropped_and_reported(module_daemon):
    def attribute(name, value):
        return {"pax_headers": {f"SCHILY.xattr.{name}": value}}

    before = set(store(module_daemon)["layers"])
    result = try_import(module_daemon, runnable(
        Layer(file("d/old"), file("secret", "hidden"), file("was-file")),
        Layer(
            directory("d", **attribute("user.overlay.opaque", "y")),
            directory("e", **attribute("user.overlay.redirect", "/d")),
            file("f", "own", **attribute("user.overlay.origin", "x")),
            file("g", "own", **attribute("trusted.overlay.metacopy", "")),
            file("ping", "", 0o755, **attribute("security.capability", "\x01\x00\x00\x02")),
            file("su", "", 0o6755),
            oci.entry("was-file", tarfile.CHRTYPE, 0o666, devmajor=1, devminor=3),
            oci.entry("e/disk", tarfile.BLKTYPE, 0o666, devmajor=8),
        ),
    ))
    assert "capabilities are dropped (files: 2)" in result.stderr
    assert "device nodes are left out (entries: 2)" in result.stderr

    instance = module_daemon.create(image_spec(result.reference))
    assert shell(instance, "ls -A d; ls -A e; cat f g; test ! -e was-file") == "old\nownown"
    for name in set(store(module_daemon)["layers"]) - before:
        for path in (module_daemon.state / "images/layers" / name).rglob("*"):
            assert not path.lstat().st_mode & 0o6000
            assert not [x for x in os.listxattr(path, follow_symlinks=False) if "selinux" not in x]


def test_each_limit_admits_an_image_at_it_and_refuses_one_past_it(make_daemon):
    daemon = make_daemon(BULKHEAD_MAX_IMAGE_SIZE="1m", BULKHEAD_MAX_IMAGE_ENTRIES=200)

    def sized(extra):
        return Image(Layer(file("a", bytes(1 << 19))), Layer(file("b", bytes((1 << 19) + extra))))

    def numerous(extra):
        return Image(Layer(*(file(f"implied/{i}") for i in range(199 + extra))))

    def deep(extra):
        return Image(Layer(file("d/" * (128 + extra) + "f")))

    def windowed(extra):
        tar = oci.make_tar([file("f", str(extra))])
        blob = subprocess.check_output(["zstd", "-1c", f"--long={27 + extra}"], input=tar)
        return Image(Layer(tar=tar, blob=blob, compression="zstd"))

    def padded(extra):
        return Image(Layer(tar=oci.make_tar([file("f")]) + bytes((15 + 2 * extra) << 20)))

    for make, message in (
        (sized, "BULKHEAD_MAX_IMAGE_SIZE"), (numerous, "BULKHEAD_MAX_IMAGE_ENTRIES"),
        (deep, "more than 128 deep"), (windowed, "128 MiB"), (padded, "too much padding"),
    ):
        load(daemon, make(0))
        assert message in refused_import(daemon, make(1))

    load(daemon, Image(Layer(file("f", pax_headers={"comment": "x" * 100_000}))))
    refused_import(daemon, Image(Layer(file("f", pax_headers={"comment": "x" * 20_000_000}))))


def test_damage_is_named_even_where_the_digests_agree_with_it(module_daemon):
    good = Layer(file("f", random.Random(1).randbytes(100_000)))
    zstd = oci.compress(good.tar, "zstd")
    for layer, message in (
        (Layer(tar=good.tar[:50_000]), "archive is truncated"),
        (Layer(tar=good.tar[:512 + 99_999]), "archive is truncated"),
        (Layer(tar=oci.make_tar([file("empty")])[:500]), "archive is truncated"),
        (Layer(tar=good.tar, blob=good.blob[:-4]), "compressed data is truncated"),
        (Layer(tar=good.tar, blob=zstd[:-9]), "compressed data is truncated"),
        (Layer(tar=good.tar, blob=good.blob[:-8] + bytes(8)), "gzip data is damaged"),
        (Layer(tar=b"not a tar file " * 100), "truncated or damaged"),
        (Layer(tar=good.tar + bytes(512), blob=good.blob), "its diff id: digest mismatch"),
    ):
        assert message in refused_import(module_daemon, Image(Layer(file("fine")), layer))
    load(module_daemon, Image(Layer(file("fine")), good))
