#!/usr/bin/env bash
# Installs, then runs the tests. Arguments go to pytest.
set -euo pipefail
EXTRAS="[dev]" source "$(dirname "$0")/install.sh"

python -m pytest -n 2 --dist loadfile "$@"
