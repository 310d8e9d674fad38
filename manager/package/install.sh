#!/bin/sh
# Installs a package, inside a sandbox: install.sh KIND_STEP PROGRAM PACKAGE...
#
# `fetch` is the only step that is given $CREDENTIAL, and with one it runs none of the package's
# code. `finish` then runs in a fresh sandbox, and prints the entry point, the directory for PATH
# and the version, one a line. A `fetch` that prints "as-typed" has found nothing to install.
#
# The layer is mounted at /.bulkhead now and will be seen at / later. It holds a link of that name
# to itself, so the absolute paths that installers write into files are right at both times.
set -eu

step=$1 program=$2
shift 2
root=/.bulkhead/bulkhead-package
exec 3>&1 >&2 </dev/null

if [ "${TOOL%/*}" != "$TOOL" ]; then
    PATH=${TOOL%/*}:$PATH
fi

as_typed() {
    echo as-typed >&3
    exit 0
}

# An npx with no npm beside it, or a uvx with no uv, is somebody's wrapper.
comes_with() {
    found=$(command -v "$TOOL") && [ -x "${found%/*}/$1" ]
}

make_layer() {
    mkdir -p "$root"
    ln -sfn . /.bulkhead/.bulkhead
}

report() {
    sync -f "$root" 2>/dev/null || true
    printf '%s\n' "$@" >&3
}

configure_npm() {
    export npm_config_audit=false npm_config_fund=false npm_config_update_notifier=false
    export npm_config_color=false npm_config_progress=false npm_config_global=false
    # The gateway refuses at once what it will refuse again, so long pauses gain nothing.
    export npm_config_fetch_retry_mintimeout=500 npm_config_fetch_retry_maxtimeout=3000
    if [ -n "$MIRROR" ]; then
        export npm_config_registry="$MIRROR"
    fi
}

# npx prefers what is installed already, unless a version is asked for.
is_installed_already() {
    node=$(command -v node)
    case $1 in
    ?*@*) false ;;
    *) [ -e "node_modules/$1" ] || [ -e "node_modules/.bin/$1" ] ||
        [ -e "${node%/bin/*}/lib/node_modules/$1" ] || [ -e "/usr/local/lib/node_modules/$1" ] ;;
    esac
}

npm_fetch() {
    if ! comes_with npm || is_installed_already "$1"; then
        as_typed
    fi
    configure_npm
    make_layer
    cd "$root"
    echo '{"private": true}' >package.json

    if [ -z "${CREDENTIAL-}" ]; then
        npm install -- "$@" 3>&-
        return
    fi
    # npm builds linked and git dependencies in spite of --ignore-scripts, so it may start nothing.
    echo 'require("child_process").ChildProcess.prototype.spawn = () => {
        throw new Error("a dependency has to be built from git or from a directory, " +
            "and no program may run beside the credential of the mirror");
    };' >/tmp/start-nothing.cjs
    registry=${MIRROR:-$(npm config get registry)}
    printf '%s:_authToken=%s\n' "${registry#*:}" "$CREDENTIAL" >/tmp/npmrc
    unset CREDENTIAL
    NODE_OPTIONS=--require=/tmp/start-nothing.cjs \
        npm install --userconfig /tmp/npmrc --ignore-scripts -- "$@" 3>&-
    : >scripts-not-run
}

npm_finish() {
    configure_npm
    cd "$root"
    if [ -e scripts-not-run ]; then
        rm scripts-not-run
        npm rebuild 3>&-
    fi

    # The rule is npx's: the only program that there is, or the one named after the package.
    # shellcheck disable=SC2016
    found=$(node -e '
        const [specifier, wanted] = process.argv.slice(1);
        const name = specifier.replace(/(.)@.*/, "$1");
        const bare = name.replace(/^@.*\//, "");
        const manifest = require(`${process.cwd()}/node_modules/${name}/package.json`);
        const bin = typeof manifest.bin === "string" ? { [bare]: manifest.bin } : manifest.bin || {};
        const only = new Set(Object.values(bin)).size === 1 && Object.keys(bin)[0];
        const program = wanted || only || (bin[bare] && bare);
        if (!program) {
            console.error(`${name} has no default program (it has: ${Object.keys(bin).join(", ") ||
                "none"}); name one: npx -p ${name} PROGRAM`);
            process.exit(1);
        }
        console.log(`${program.replace(/.*\//, "")} ${name}@${manifest.version}`);
    ' "$1" "$program")

    bin=/bulkhead-package/node_modules/.bin
    program=${found%% *}
    if [ -e "/.bulkhead$bin/$program" ]; then
        program=$bin/$program
    fi
    report "$program" "$bin" "${found#* }"
}

uv_fetch() {
    comes_with uv || as_typed
    make_layer
    export UV_TOOL_DIR="$root/tools" UV_TOOL_BIN_DIR="$root/bin" UV_PYTHON_INSTALL_DIR="$root/python"
    export UV_LINK_MODE=copy UV_NO_PROGRESS=1 UV_COMPILE_BYTECODE=1 NO_COLOR=1
    PATH=$PATH:$UV_TOOL_BIN_DIR

    if [ -n "${CREDENTIAL-}" ]; then
        # Building runs the package's code, and so does any start of its interpreter.
        export UV_NO_BUILD=1 UV_COMPILE_BYTECODE=0
        MIRROR="${MIRROR%%://*}://$CREDENTIAL@${MIRROR#*://}"
        : >"$root/not-compiled"
    fi
    if [ -n "$MIRROR" ]; then
        export UV_DEFAULT_INDEX="$MIRROR"
    fi

    main=$1
    shift
    for extra; do
        shift
        set -- "$@" --with "$extra"
    done
    uv tool install ${UV_NO_BUILD:+--no-build} \
        ${PYTHON_VERSION_WANTED:+--python "$PYTHON_VERSION_WANTED"} "$@" -- "$main" 3>&-
    rm -f "$root"/tools/*/uv-receipt.toml
}

uv_finish() {
    set -- "$root"/tools/*/pyvenv.cfg
    environment=${1%/*}
    if [ ! -x "$environment/bin/$program" ]; then
        echo "the package has no program named $program (it has: $(cd "$root/bin" && echo *));" \
            "name one: uvx --from PACKAGE PROGRAM"
        exit 1
    fi
    if [ -e "$root/not-compiled" ]; then
        rm "$root/not-compiled"
        "$environment/bin/python" -m compileall -qq "$environment/lib" 3>&- || true
    fi

    name=${environment##*/}
    version=$("$environment/bin/python" -c \
        'import importlib.metadata as m, sys; print(m.version(sys.argv[1]))' "$name" 3>&- | tail -n 1)
    report "$environment/bin/$program" "$environment/bin" "$name==$version"
}

case $step in
npm_fetch) npm_fetch "$@" ;;
npm_finish) npm_finish "$@" ;;
uv_fetch) uv_fetch "$@" ;;
uv_finish) uv_finish ;;
esac
