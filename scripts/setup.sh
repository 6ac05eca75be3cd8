# shellcheck shell=bash
# Gives the other scripts their tools and libraries. Source it, then call:
#
#   mpx_require GROUP...              install what build, test, lint, fuzz, site, slurm or aarch64 lack, and export it
#   mpx_require_python GROUP...       install those dependency groups of pyproject.toml in build/venv
#   mpx_stage NAME COMMAND...         run it, and say how long it took; mpx_print_stages lists them all
#   mpx_use_ccache                    let new build folders compile through ccache
#   mpx_allow_mpirun                  let Open MPI run as root and with more ranks than cores
#   mpx_build_release                 all that build/release needs, and then that, for a run on MPX_RANKS ranks
#
# Without root or sudo the packages are unpacked under .deps/; delete it to start over.
# Messages go to stderr because programs parse the stdout of the callers.

_mpx_repo=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)

_mpx_group_packages() {
  case $1 in
    build) echo g++ cmake ninja-build pkg-config libopenmpi-dev openmpi-bin \
      libhwy-dev libcli11-dev nlohmann-json3-dev libxxhash-dev python3-dev python3-venv ;;
    test) echo libgtest-dev libgmock-dev ccache iproute2 bindfs fuse3 mpich ;;
    aarch64) echo g++-aarch64-linux-gnu qemu-user ;;
    fuzz) echo clang libclang-rt-dev ;;
    site) echo doxygen python3-venv ;;
    slurm) echo slurm-wlm iproute2 ;;
    lint) echo clang-format clang-22 clang-tidy-22 shellcheck ;;
    *) _mpx_say "unknown package group '$1'" && return 1 ;;
  esac
}

mpx_require() {
  local group names name packages=() tree=$_mpx_repo/.deps/default skip=''
  if _mpx_has_other_mpi; then
    # A separate tree, so that an Open MPI unpacked earlier cannot shadow the user's MPI.
    tree=$_mpx_repo/.deps/other-mpi skip='*openmpi*'
  fi
  for group in "$@"; do
    names=$(_mpx_group_packages "$group") || return 1
    for name in $names; do
      # shellcheck disable=SC2053 # $skip is a pattern.
      [[ $name == $skip ]] || packages+=("$name")
    done
  done
  ((${#packages[@]})) || return 0

  if _mpx_has dpkg-query && _mpx_has apt-get; then
    _mpx_provide "$tree" "${packages[@]}" || return 1
  elif [[ -z ${_MPX_LISTED_PACKAGES-} ]]; then
    _mpx_say "no apt here; make sure you have the equivalents of: ${packages[*]}"
    export _MPX_LISTED_PACKAGES=1
  fi
  # CMake defaults to make, which no group installs.
  _mpx_has make || export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}
}

mpx_require_python() {
  local venv=$_mpx_repo/build/venv
  if [[ ! -x $venv/bin/uv ]]; then
    python3 -m venv "$venv" && "$venv/bin/pip" install --quiet --disable-pip-version-check uv || return
  fi >&2
  # By itself uv trusts only its own certificates, and so not a site's proxy.
  (cd "$_mpx_repo" && UV_SYSTEM_CERTS=1 "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "${@/#/--group=}") >&2
}

mpx_stage() {
  local name=$1 start=$SECONDS
  shift
  "$@"
  _mpx_stages+=("$(printf '%5d s  %s' $((SECONDS - start)) "$name")")
  _mpx_say "$name took $((SECONDS - start)) s"
}

mpx_print_stages() { printf '%s\n' "${_mpx_stages[@]}"; }

mpx_use_ccache() {
  _mpx_has ccache || return 0
  export CMAKE_{C,CXX,CUDA}_COMPILER_LAUNCHER=ccache
  # Precompiled headers need the first. With the second, a miss costs no run of the preprocessor.
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime CCACHE_DEPEND=1
}

mpx_allow_mpirun() {
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  # Open MPI 4 reads the first, Open MPI 5 the second.
  export OMPI_MCA_rmaps_base_oversubscribe=1
  export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy:-:oversubscribe}
}

mpx_build_release() {
  if ! [[ ${MPX_RANKS:-2} =~ ^[1-9][0-9]*$ ]]; then
    echo "MPX_RANKS: '$MPX_RANKS' is not a number of ranks" >&2
    return 2
  fi
  mpx_require build || return
  (
    cd "$_mpx_repo" || exit
    [[ -f build/release/build.ninja ]] || cmake --preset release || exit
    cmake --build --preset release
  ) >&2 && mpx_allow_mpirun
}

_mpx_say() { echo "mpx: $*" >&2; }

_mpx_has() { command -v "$1" >/dev/null; }

# Debian's own Open MPI does not count: it provides mpicc even when the headers are missing.
_mpx_has_other_mpi() {
  _mpx_has mpicc && _mpx_has mpirun &&
    [[ $(readlink -f "$(command -v mpicc)") != */usr/bin/opal_wrapper ]]
}

_mpx_can_sudo() {
  _mpx_has sudo || return 1
  sudo -n true 2>/dev/null || { (: </dev/tty) 2>/dev/null && sudo -v; }
}

# _mpx_provide TREE PACKAGE...
_mpx_provide() {
  local tree=$1 installed name missing=()
  shift
  # dpkg-query fails on names it has never seen, but still reports the others.
  installed=$(dpkg-query -W -f '<${Package} ${db:Status-Status}>' "$@" 2>/dev/null) || true
  for name in "$@"; do
    [[ $installed == *"<$name installed>"* ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0

  # An existing tree stays in use: build directories refer to it, and sudo would ask every time.
  if [[ -d $tree/root ]] || { ((EUID != 0)) && ! _mpx_can_sudo; }; then
    "$BASH" "$_mpx_repo/scripts/unpack-packages.sh" "$tree" "${missing[@]}" </dev/null >&2 &&
      _mpx_use_unpacked "$tree/root" && return 0
  else
    _mpx_apt_install "${missing[@]}" </dev/null >&2 && return 0
  fi
  _mpx_say "could not install: ${missing[*]}"
  _mpx_say "fix the error above, or install these packages yourself, and run again"
  return 1
}

_mpx_apt_install() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=600)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  _mpx_say "installing $*"
  # One broken third-party source fails the update, yet the packages may be available.
  "${apt[@]}" update || _mpx_say "apt-get update failed; trying the package lists at hand"
  "${apt[@]}" install -y --no-install-recommends --no-remove "$@"
}

# _mpx_prepend VARIABLE DIRECTORY...: adds the directories that exist and are not yet listed.
_mpx_prepend() {
  local variable=$1 directory added=''
  shift
  for directory in "$@"; do
    if [[ -d $directory && :${!variable-}: != *":$directory:"* ]]; then
      added+=:$directory
    fi
  done
  [[ -z $added ]] || export "$variable=${added#:}${!variable:+:${!variable}}"
}

# _mpx_locate VARIABLE ROOT PATH: exports the unpacked PATH if there is one, else the system's.
_mpx_locate() {
  if [[ -e $2$3 ]]; then export "$1=$2$3"; else export "$1=$3"; fi
}

_mpx_use_unpacked() {
  local root=$1 arch=$HOSTTYPE-$OSTYPE
  local usr=$root/usr lib=/usr/lib/$arch
  _mpx_prepend PATH "$usr/bin"
  _mpx_prepend CMAKE_PREFIX_PATH "$usr"
  _mpx_prepend PKG_CONFIG_PATH "$root$lib/pkgconfig" "$usr/share/pkgconfig"
  _mpx_prepend LIBRARY_PATH "$root$lib" "$root/lib/$arch" "$usr/lib"
  _mpx_prepend LD_LIBRARY_PATH "$root$lib" "$root/lib/$arch" "$usr/lib"
  _mpx_prepend C_INCLUDE_PATH "$usr/include/$arch" "$usr/include"
  # libstdc++ reaches the C headers with #include_next, so it has to come before them.
  _mpx_prepend CPLUS_INCLUDE_PATH "$usr"/include/c++/* "$usr/include/$arch"/c++/* \
    "$usr/include/$arch" "$usr/include"

  # Debian builds Open MPI with absolute directories, so OPAL_PREFIX alone does not move them.
  [[ -d $root$lib/openmpi ]] || return 0
  _mpx_locate OPAL_INCLUDEDIR "$root" "$lib/openmpi/include"
  _mpx_locate OPAL_LIBDIR "$root" "$lib/openmpi/lib"
  _mpx_locate OPAL_PKGLIBDIR "$root" "$lib/openmpi/lib/openmpi3"
  _mpx_locate OPAL_PKGDATADIR "$root" /usr/share/openmpi
  _mpx_locate OPAL_SYSCONFDIR "$root" /etc/openmpi
  _mpx_locate PMIX_MCA_mca_base_component_path "$root" "$lib/pmix2/lib/pmix"
  _mpx_locate PMIX_PKGDATADIR "$root" "$lib/pmix2/share/pmix"
  _mpx_locate HWLOC_PLUGINS_PATH "$root" "$lib/hwloc"
  [[ ! -e $usr/bin/mpirun ]] || export OPAL_PREFIX=$usr
}
