# Sourced by the other scripts. Moves to the top of the checkout and installs environments on first use.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install_into() {
  local folder=$1 wanted
  shift
  wanted="$PWD $* $(cat pyproject.toml scripts/*.txt | cksum)"
  if [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into $folder; the first time takes a few minutes." >&2
    "${PYTHON:-python3}" -m venv "$folder"
    "$folder/bin/python" -m pip install --quiet "$@" >&2
    echo "$wanted" >"$folder/installed"
  fi
}

use_project() {
  local extras=torch,dev
  [ "$(uname -sm)" != "Linux x86_64" ] || extras+=,rtx,plugin  # elsewhere, their tests skip
  install_into .venv --constraint scripts/constraints.txt --editable ".[$extras]"
  PATH="$PWD/.venv/bin:$PATH"
}

install_peers() {
  install_into .venv-peers --no-compile --requirement scripts/peers.txt --editable ".[torch]"
  export YOLO_OFFLINE=1 YOLO_AUTOINSTALL=false YOLO_VERBOSE=false
}
