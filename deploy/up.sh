#!/bin/sh
# Builds the Jetson image and starts it with Compose. The first run writes deploy/.env, with a new API key.
set -eu
cd "$(dirname -- "$(readlink -f -- "$0")")"

fail() {
    echo "up.sh: $1" >&2
    exit 1
}

note() {
    echo "up.sh: $1"
}

# A value of the configuration, as Compose has worked it out from .env and the environment.
setting() {
    printf '%s\n' "$config" | sed -n "s/^[ -]*$1: //p" | tr -d "\"'"
}

# Docker 28 needs the kernel's iptables table "raw" for a bridge, and JetPack 6.0 to 6.2 have none. A kernel module or
# a setting of Docker can mend that, so versions do not tell: a trial container does.
has_bridge() {
    docker image inspect "$BASE" >/dev/null 2>&1 || docker pull "$BASE" ||
        fail "The base image $BASE cannot be pulled. Check the network, or set BASE in $PWD/.env."
    refusal=$(docker run --rm --publish 127.0.0.1::8000 --entrypoint true "$BASE" 2>&1) && return 0
    case $refusal in
    *iptables*raw*) return 1 ;;
    *) fail "Docker cannot start a trial container. Mend that, or use deploy/systemd. It says: $refusal" ;;
    esac
}

# The server itself listens where Docker would have published it.
up_on_host_network() {
    address=$(setting host_ip)
    port=$(setting published)
    cause="Docker cannot make a bridge network, since this kernel lacks the iptables table raw (CONFIG_IP_NF_RAW)"
    case $port in '' | *[!0-9]*) port=0 ;; esac
    [ "$port" -ge 1024 ] || fail "$cause. On the host's network the server needs one fixed port of 1024 or above. \
Set ABREAST_PUBLISH to one in $PWD/.env, or install JetPack 6.2.1 or Docker 27.5.1."
    export ABREAST_LISTEN_ADDRESS="${address:-0.0.0.0}" ABREAST_LISTEN_PORT="$port"
    note "$cause. Using the host's network: the server listens on $ABREAST_LISTEN_ADDRESS, port $port."
    docker build --network host --build-arg BASE --file Dockerfile --tag abreast:jetson ..
    docker compose --file compose.yaml ${override:+--file "$override"} --file compose.host-network.yaml \
        up --no-build --detach "$@"
}

docker compose version >/dev/null 2>&1 || fail "Docker with its Compose plugin is needed. Install it, or use deploy/systemd."
runtimes=$(docker info --format '{{json .Runtimes}}') ||
    fail "Docker does not answer. Start it, and use sudo or join the group docker."
case $runtimes in
*'"nvidia"'*) ;;
*) fail "Docker has no NVIDIA runtime. Run: sudo nvidia-ctk runtime configure && sudo systemctl restart docker" ;;
esac

if [ ! -e .env ]; then
    key=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
    render=$(getent group render video | head -n 1 | cut -d : -f 3)
    (umask 077 && printf 'ABREAST_API_KEY=%s\nRENDER_GID=%s\n' "$key" "$render" >.env)
fi
mkdir -p models
[ "$(id -u)" != 0 ] || chown --no-dereference --reference=. .env models # under sudo they stay the user's

config=$(docker compose config)
BASE=$(setting BASE)
if [ -z "$BASE" ] || [ "$BASE" = null ]; then
    BASE=$(sed -n 's/^ARG BASE=//p' Dockerfile)
    case $(dpkg-query --show --showformat '${Version}' nvidia-l4t-core 2>/dev/null) in
    36.3.*)
        BASE=${BASE%:*}:r36.3.0
        note "This is JetPack 6.0, so the base image is $BASE."
        ;;
    esac
fi
export BASE
# Compose reads this by itself only while no file is named.
override=$(find . -maxdepth 1 -name 'compose.override.y*ml' | head -n 1)

if has_bridge; then
    docker compose up --build --detach "$@"
else
    up_on_host_network "$@"
fi
echo "Started. The API key is in $PWD/.env. The first start builds engines for some minutes; to watch it:"
echo "    docker compose --project-name abreast logs --follow server"
