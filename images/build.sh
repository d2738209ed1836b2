#!/bin/sh
# Builds the three images, and pushes them if PUSH=1. It needs a container builder and nothing else.
#
#   REGISTRY, TAG   The images are called REGISTRY/mpstrain-NAME:TAG.
#   PLATFORM        The nodes' platform, by default linux/amd64. Separate several with commas.
#   BUILDER         docker, podman or buildah. By default, the first that works.
#   BUILD_FLAGS     More flags for the builder, such as --network=host.
#   BASE, TORCH_INDEX_URL, PIP_INDEX_URL, PIP_FIND_LINKS, PIP_CERT
#                   These go to the Dockerfiles. The last two may be paths on this machine. No image keeps those
#                   files, or a password in an index's address.
set -eu
cd "$(dirname "$0")/.."

fail() {
    echo "make images: $*" >&2
    exit 2
}

find_builder() {
    for candidate in docker podman buildah; do
        if "$candidate" info >/dev/null 2>&1; then
            echo "$candidate"
            return
        fi
    done
    fail "found no container builder that works. Install docker, podman or buildah, and check its \`info\` command."
}

registry=${REGISTRY:-localhost}
tag=${TAG:-$(sed -n 's/^VERSION = "\(.*\)"$/\1/p' trainer/mpstrain/api/__init__.py)}
platform=${PLATFORM:-linux/amd64}
builder=${BUILDER:-$(find_builder)}
case ${PUSH:-0} in 0) push=false ;; *) push=true ;; esac
case $platform in *,*) several_platforms=true ;; *) several_platforms=false ;; esac
if $several_platforms && ! $push; then
    fail "an image for several platforms exists only in a registry. Add PUSH=1, or name one PLATFORM."
fi

# The builder's flags are gathered in "$@". Docker has no --volume for a build, so there each RUN gets mounts instead.
# shellcheck disable=SC2086
set -- --platform="$platform" ${BUILD_FLAGS:-}
docker_mounts=
pip_settings=[global]
for name in BASE TORCH_INDEX_URL PIP_INDEX_URL PIP_FIND_LINKS PIP_CERT; do
    value=$(printenv "$name") || continue
    case $name:$value in
    *:) continue ;;
    PIP_FIND_LINKS:http://* | PIP_FIND_LINKS:https://*) ;;
    PIP_FIND_LINKS:* | PIP_CERT:*)
        [ -e "$value" ] || fail "$name is $value, which does not exist. Name one path, or unset it."
        if [ "$builder" != docker ]; then
            set -- "$@" --volume="$(realpath "$value"):/run/$name:ro"
        elif [ "$name" = PIP_CERT ]; then
            set -- "$@" --secret="id=cert,src=$value"
            docker_mounts="$docker_mounts--mount=type=secret,id=cert,target=/run/$name "
        else
            set -- "$@" --build-context="wheels=$(realpath "$value")"
            docker_mounts="$docker_mounts--mount=type=bind,from=wheels,target=/run/$name "
        fi
        value=/run/$name
        ;;
    esac
    case $name in
    TORCH_INDEX_URL) setting=extra-index-url ;;
    PIP_INDEX_URL) setting=index-url ;;
    PIP_FIND_LINKS) setting=find-links ;;
    *) set -- "$@" --build-arg="$name=$value" && continue ;;
    esac
    pip_settings="$pip_settings
$setting = $value"
done
# An address may hold a password, so it reaches pip as a secret. Its checksum, less the login, tells layers apart.
export MPSTRAIN_PIP_SETTINGS="$pip_settings"
sources=$(printf %s "$pip_settings" | sed 's|//[^/]*@|//|' | cksum)
set -- "$@" --secret=id=pip,env=MPSTRAIN_PIP_SETTINGS --build-arg="SOURCES=${sources%% *}"

for image in operator mps trainer; do
    reference=${registry%/}/mpstrain-$image:$tag
    dockerfile=images/$image/Dockerfile
    if [ "$builder" = docker ]; then
        if $push; then output=--push; else output=--load; fi
        sed "s|^RUN |RUN $docker_mounts|" "$dockerfile" | docker buildx build "$@" $output --file=- --tag="$reference" .
    elif $several_platforms; then
        # A list that is left from an earlier build would keep that build's images too.
        "$builder" manifest rm "$reference" >/dev/null 2>&1 || true
        "$builder" build "$@" --layers --file="$dockerfile" --manifest="$reference" .
        "$builder" manifest push --all "$reference" "docker://$reference"
    else
        "$builder" build "$@" --layers --file="$dockerfile" --tag="$reference" .
        if $push; then "$builder" push "$reference"; fi
    fi
    echo "built $reference for $platform"
done
