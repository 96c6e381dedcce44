# shellcheck shell=bash
# Installs what is missing from the package lists. Sourced from the project's root.

tools=$PWD/target/tools
export PATH=$tools/cargo/bin:$tools/python/bin:$tools/npm/node_modules/.bin:$PATH:$tools/conda/bin

# need_debian LIST: each line is a package, then a command that succeeds where it is present.
need_debian() {
    local package probe missing=() as_root=()
    while read -r package probe; do
        [[ -z $package || $package == \#* ]] && continue
        bash -c "$probe" </dev/null &>/dev/null || missing+=("$package")
    done <"$1"
    ((${#missing[@]})) || return 0

    if ! command -v apt-get >/dev/null; then
        echo "Install your system's equivalent of these Debian packages: ${missing[*]}" >&2
        return 1
    fi
    echo "Installing Debian packages: ${missing[*]}"
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}"
}

# need_python LIST: a requirements file, installed into a virtual environment under target/.
need_python() {
    local installed=$tools/python/installed-${1//\//-}
    cmp -s "$1" "$installed" && return 0
    echo "Installing into target/tools/python: $(sed '/^#/d' "$1" | xargs)"
    [[ -x $tools/python/bin/pip ]] || python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install --quiet --disable-pip-version-check --requirement "$1"
    cp "$1" "$installed"
}

# need_npm LIST: each line is a package at an exact version, installed under target/.
need_npm() {
    local installed=$tools/npm/installed-${1//\//-} packages
    cmp -s "$1" "$installed" && return 0
    mapfile -t packages < <(sed '/^#/d' "$1")
    echo "Installing into target/tools/npm: ${packages[*]}"
    npm install --prefix "$tools/npm" --silent --ignore-scripts --no-audit --save-exact "${packages[@]}"
    cp "$1" "$installed"
}

# need_cargo LIST: each line is CRATE@VERSION from crates.io, installed under target/.
# A debug build compiles sooner, and these tools do little work of their own.
need_cargo() {
    local installed=$tools/cargo/installed-${1//\//-} packages
    cmp -s "$1" "$installed" && return 0
    mapfile -t packages < <(sed '/^#/d' "$1")
    echo "Installing into target/tools/cargo: ${packages[*]}"
    cargo install --quiet --locked --debug --root "$tools/cargo" "${packages[@]}"
    cp "$1" "$installed"
}

# need_conda LIST: each line is a conda-forge package, then its program. One on PATH will do.
need_conda() {
    local package program missing=() action=create
    while read -r package program; do
        [[ -z $package || $package == \#* ]] && continue
        command -v "$program" >/dev/null || missing+=("$package")
    done <"$1"
    ((${#missing[@]})) || return 0

    if ! command -v micromamba >/dev/null; then
        echo "Install micromamba, or put these on PATH (conda-forge's names): ${missing[*]}" >&2
        return 1
    fi
    echo "Installing into target/tools/conda: ${missing[*]}"
    [[ -d $tools/conda/conda-meta ]] && action=install
    micromamba "$action" --yes --quiet --prefix "$tools/conda" --channel conda-forge "${missing[@]}"
}

if ! command -v cargo >/dev/null; then
    echo "Install Rust first: https://rustup.rs" >&2
    exit 1
fi
