#!/usr/bin/env bash
# Installs the working tree as a stranger would, and runs the demo away from the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

install_into() {
    "$python" -m venv "$1"
    "$1/bin/python" -m pip --quiet install "$2"
}

check() {
    local package
    package=$("$1/bin/python" -c 'import cupy_pools; print(cupy_pools.__path__[0])')
    [[ $package == "$work/$1/"* ]]
    cmp "$checkout/cupy_pools/py.typed" "$package/py.typed"
    diff -r "$checkout/cupy_pools/include" "$package/include"
    for stub in "$checkout"/cupy_pools/_native/*.pyi; do
        cmp "$stub" "$package/_native/${stub##*/}"
    done
    # Without CUDA's libraries CuPy cannot compile kernels, so a GPU stays hidden.
    CUDA_VISIBLE_DEVICES= "$1/bin/cupy-pools" demo
}

# A repository of its own, so that uncommitted changes are tested too.
git init --quiet --bare repository
snapshot() { git --git-dir "$work/repository" --work-tree "$checkout" -C "$checkout" "$@"; }
snapshot add --all
snapshot -c user.name=test -c user.email= -c commit.gpgsign=false commit --quiet -m snapshot

echo "== A wheel built from the sdist, with CuPy"
git clone --quiet repository source
install_into builder build
builder/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source
install_into from_wheel "$(echo dist/*.whl)[cuda12]"
from_wheel/bin/python -c 'import cupy'
check from_wheel

echo "== From git, without CuPy"
install_into from_git "git+file://$work/repository"
from_git/bin/python -c 'import importlib.util as u; assert not u.find_spec("cupy")'
check from_git
