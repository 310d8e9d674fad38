# shellcheck shell=bash
# Prepares a host for the tests and benchmarks: an account, Node and the official MCP packages.
# Source it after common.sh, as root.

: "${source_dir:?source common.sh first}"
test_user=bulkhead-test
cache=/var/tmp/bulkhead-test

prepare_cache() {
    [[ -e $cache ]] || mkdir -m 755 "$cache"
    # Anyone can create names in /var/tmp, and root runs what is in this one.
    [[ ! -L $cache && -O $cache ]] || die "$cache is not a directory of root's: remove it"
}

# prepare_account [NAME]
prepare_account() {
    local test_user=${1:-$test_user}
    install_packages passwd uidmap
    if ! id "$test_user" &>/dev/null; then
        say "Creating the account $test_user"
        touch /etc/subuid /etc/subgid # useradd assigns ranges only where these exist
        useradd --no-create-home --home-dir /nonexistent --shell /usr/sbin/nologin "$test_user"
    fi
    grep -q "^$test_user:" /etc/subuid ||
        die "$test_user has no subordinate ids: add some with usermod --add-subuids --add-subgids"
}

# install_servers PACKAGE...: for packages whose programs the tests start themselves. Debian would
# start each as a service, now and at every boot.
install_servers() {
    local package new=() units
    for package; do
        package_installed "$package" || new+=("$package")
    done
    ((${#new[@]} > 0)) || return 0

    units=$(enabled_services)
    (
        if [[ ! -e /usr/sbin/policy-rc.d ]]; then
            trap 'rm -f /usr/sbin/policy-rc.d' EXIT
            install -m 755 /dev/stdin /usr/sbin/policy-rc.d <<<$'#!/bin/sh\nexit 101'
        fi
        install_packages "${new[@]}"
    )
    comm -13 <(echo "$units") <(enabled_services) | xargs -r systemctl --quiet disable
}

enabled_services() {
    [[ -d /run/systemd/system ]] || return 0
    systemctl list-unit-files --type=service --state=enabled --no-legend | cut -d' ' -f1 | sort
}

# conda_create DIRECTORY PACKAGE...
conda_create() {
    rm -rf "$1"
    quietly micromamba create -y -p "$1" --override-channels -c conda-forge "${@:2}" ||
        die "micromamba could not install ${*:2}"
    chmod -R a+rX "$1"
}

# Node 22, uv and Traefik are in no Debian or Ubuntu release that we support.
prepare_tools() {
    local tools=$cache/tools
    if have micromamba; then
        [[ -x $tools/bin/node && -x $tools/bin/uv && -x $tools/bin/traefik ]] && return
        say "Installing Node, uv and Traefik from conda-forge"
        conda_create "$tools" 'nodejs>=22.19,<23' uv traefik
    elif [[ ! -x $tools/bin/node ]]; then
        say "Installing Node from npm. Without micromamba, tests that need uv or Traefik are skipped"
        have npm || install_packages npm
        quietly npm install --global --prefix "$tools" node@22 npm@10 ||
            die "npm could not install Node 22"
        chmod -R a+rX "$tools"
    fi
}

# Nomad, Postgres, and an account for each of a fleet's three hosts.
prepare_fleet() {
    local number
    install_servers postgresql redis-server nftables
    for number in 1 2 3; do
        prepare_account "$test_user-$number"
    done
    [[ ! -x $cache/nomad/bin/nomad ]] || return 0
    have micromamba || die "a fleet needs Nomad, which comes from conda-forge: install micromamba"
    say "Installing Nomad from conda-forge"
    conda_create "$cache/nomad" nomad=1.11.3
}

# npm_ci FROM DIRECTORY [NPM OPTION...]: installs what FROM/package-lock.json lists.
npm_ci() {
    local from=$1 directory=$2
    [[ -d $directory/node_modules ]] &&
        cmp -s "$from/package-lock.json" "$directory/package-lock.json" && return

    say "Installing the packages of ${from#"$source_dir"/}/package.json"
    mkdir -p "$directory"
    cp "$from"/package{,-lock}.json "$directory"
    if ! PATH=$cache/tools/bin:$PATH quietly npm ci --prefix "$directory" --ignore-scripts \
        --no-audit --no-fund "${@:3}"; then
        rm -f "$directory/package-lock.json"
        die "npm could not install them"
    fi
}

# Apart from the tools, whose Node comes with an npm that still runs install scripts.
prepare_npm_12() {
    [[ -x $cache/npm-12/bin/npx ]] && return
    PATH=$cache/tools/bin:$PATH quietly npm install --global --prefix "$cache/npm-12" npm@12 ||
        die "npm could not install npm 12"
}

prepare_node_packages() {
    npm_ci "$source_dir/tests" "$cache/node"
}

# What test_real_programs.py runs. Its registry serves the tarballs that npm leaves in its cache.
prepare_real_programs() {
    local directory=$cache/programs
    install_packages chromium golang-go mmdebstrap
    npm_ci "$source_dir/tests/fixtures/popular" "$directory/npm" --cache "$directory/npm/cache"

    if have micromamba && [[ ! -x $directory/conda/bin/pwsh ]]; then
        say "Installing the Python SDK, PowerShell, Bun and Deno from conda-forge"
        conda_create "$directory/conda" 'mcp>=1.28,<2' 'powershell=7.5' bun deno
    fi
    if [[ ! -e $directory/system.tar ]]; then
        say "Making an image of this system's release, with tini"
        bootstrap_system "$directory/partial.tar" --variant=essential --include=tini
        mv "$directory/partial.tar" "$directory/system.tar"
    fi
}

# The last release, built from this checkout's history with the options that the checkout gets.
prepare_release() {
    local commit=${release_commit:?}
    local directory=$cache/release-$commit
    export BULKHEAD_RELEASE=$directory/prefix
    if [[ ! -e $directory/built ]]; then
        install_packages git
        rm -rf "$directory"
        mkdir -p "$directory/source"
        git -c safe.directory="$source_dir" archive "$commit" | tar -x -C "$directory/source" ||
            die "the commit $commit is not in this checkout; try: git fetch --unshallow"
        source_dir=$directory/source build "$directory/source/build" "$BULKHEAD_RELEASE"
        touch "$directory/built"
    fi
    allow_user_namespaces "$BULKHEAD_RELEASE/bin/bulkhead"
}

prepare_guest() {
    install_packages qemu-system-x86 busybox-static cpio e2fsprogs kmod xz-utils zstd
    [[ -d $cache/kernel ]] || apt_update_once
    /usr/bin/python3 "$source_dir"/tests/vm/machine.py
}
